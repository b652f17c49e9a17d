"""Trains a low-bit image classifier. Start your own training script from this one."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import mxops
from mxops.nn import LearnedQuantizer, QActivation, QConv2D, QDense, quantize

import mxnet as mx
import numpy as np
from matplotlib.figure import Figure
from mxnet import gluon
from mxnet.gluon import nn
from tqdm import tqdm

import image_sets
from checkpoints import Checkpoint, CheckpointError, ResumableAdam
from image_sets import DataError, Split
from options import add_bits, count, positive, rate, seed

LEAST_SIZE = 16
"""What two 5x5 convolutions and two poolings leave a pixel of."""
CALIBRATION_IMAGES = 1000
WARM_UP = 1 / 12
"""Of the updates after --quantize. Adam's first would move every weight by the whole rate."""
STEP_RATE = 10
"""Times the weights' rate, after --quantize. The fitted steps are not the best to train with."""
CHECKPOINT = "checkpoint.npz"


class WaitingTrainer(gluon.Trainer):
    """Waits for the initial weights. A late fetch would get the sum of the gradients instead."""

    def _init_params(self) -> None:
        super()._init_params()
        mx.nd.waitall()


def network(
    classes: int, weight_bits: int, act_bits: int, grad_bits: int, learned_steps: bool = False
) -> nn.HybridSequential:
    def activation() -> gluon.HybridBlock:
        return nn.Activation("relu") if learned_steps or act_bits == 32 else QActivation(act_bits)

    def low_bit() -> dict[str, Any]:
        options: dict[str, Any] = {
            "weight_bits": weight_bits,
            "grad_bits": grad_bits,
            "use_bias": False,
        }
        if learned_steps and weight_bits != 32:
            del options["weight_bits"]
            options["weight_quantizer"] = LearnedQuantizer(weight_bits, signed=True, axis=0)
        if learned_steps and act_bits != 32:
            options["input_quantizer"] = LearnedQuantizer(act_bits)
        return options

    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Conv2D(16, 5), nn.MaxPool2D(), nn.BatchNorm(), activation())
        net.add(QConv2D(32, 5, **low_bit()), nn.MaxPool2D(), nn.BatchNorm(), activation())
        net.add(QDense(256, **low_bit()), nn.BatchNorm(), activation())
        net.add(nn.Dense(classes))
    return net


def load_weights(net: gluon.Block, checkpoint: Checkpoint) -> None:
    parameters = net.collect_params()
    for name, value in checkpoint.weights.items():
        parameters[name].set_data(value)


def starting_net(
    args: argparse.Namespace, task: dict[str, Any], train: Split, devices: list[mx.Context]
) -> gluon.HybridBlock:
    """With random weights, or with those of a float run and calibrated steps."""
    weight_bits, act_bits = (32, 32) if args.quantize else (args.weight_bits, args.act_bits)
    mx.random.seed(args.seed)
    net = network(task["classes"], weight_bits, act_bits, args.grad_bits, args.learned_steps)
    net.initialize(mx.init.Xavier(), devices)
    net.hybridize(static_alloc=True)
    net(mx.nd.array(train.images[:1], devices[0]))  # Settles the shapes.
    if not args.quantize:
        return net
    wanted = {"weight_bits": 32, "act_bits": 32, **task}
    load_weights(net, Checkpoint.load(args.quantize / CHECKPOINT, wanted))
    chosen = np.random.default_rng(args.seed).permutation(len(train.labels))[:CALIBRATION_IMAGES]
    net = quantize(net, train.images[chosen], args.weight_bits, args.act_bits)
    net.collect_params(".*log_step").setattr("lr_mult", STEP_RATE)
    return net


def accuracy(net: gluon.Block, test: Split, device: mx.Context) -> float:
    correct = 0
    for start in range(0, len(test.labels), 500):
        scores = net(mx.nd.array(test.images[start : start + 500], device)).asnumpy()
        correct += np.sum(scores.argmax(axis=1) == test.labels[start : start + 500])
    return 100 * correct / len(test.labels)


def train_epoch(
    net: gluon.Block,
    trainer: gluon.Trainer,
    train: Split,
    batches: Any,
    devices: list[mx.Context],
    workers: int,
) -> float:
    """`batches` yields the indices of each batch. Returns the mean loss."""
    criterion = gluon.loss.SoftmaxCrossEntropyLoss()
    means = []
    for indices in batches:
        shares = (gluon.utils.split_and_load(a[indices], devices, even_split=False) for a in train)
        pairs = list(zip(*shares))
        with mx.autograd.record():
            losses = [criterion(net(images), labels) for images, labels in pairs]
        mx.autograd.backward(losses)
        # The parameter server adds up the gradients of all workers.
        trainer.step(len(indices) * workers)
        means.append(sum(loss.sum().asscalar() for loss in losses) / len(indices))
        batches.set_postfix(loss=f"{np.mean(means[-50:]):.3f}", refresh=False)
    return float(np.mean(means))


def plot(history: list[dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    titles = {"loss": "Training loss", "accuracy": "Test accuracy, %"}
    for place, (key, title) in enumerate(titles.items(), 1):
        axes = figure.add_subplot(1, 2, place, title=title, xlabel="Epoch")
        axes.plot(range(1, len(history) + 1), [record[key] for record in history], marker="o")
        axes.locator_params(axis="x", integer=True)
    figure.savefig(path)


def run(args: argparse.Namespace) -> None:
    train, test = image_sets.read_folder(args.data) if args.data else image_sets.digits()
    if min(train.images.shape[2:]) < LEAST_SIZE:
        raise DataError(f"the images in {args.data} must be at least {LEAST_SIZE}x{LEAST_SIZE}")
    store = mx.kv.create(args.kvstore)
    steps = len(train.labels) // (args.batch_size * store.num_workers)
    if steps == 0:
        raise DataError(f"{len(train.labels)} training images are too few for --batch-size")
    devices = [mx.gpu(index) for index in args.gpus] or [mx.cpu()]
    out = args.out / f"worker{store.rank}" if store.rank else args.out
    out.mkdir(parents=True, exist_ok=True)

    task = {
        "classes": int(max(train.labels.max(), test.labels.max())) + 1,
        "image size": list(train.images.shape[2:]),
    }
    settings = {
        **{name: getattr(args, name) for name in ("weight_bits", "act_bits", "grad_bits")},
        **task,
        "--learned-steps": args.learned_steps or None,
        "--quantize": args.quantize and str(args.quantize.resolve()),
        "steps per epoch": steps,
    }
    path = out / CHECKPOINT
    state = Checkpoint.load(path, settings) if args.resume else Checkpoint(settings)

    net = starting_net(args, task, train, devices)
    load_weights(net, state)
    # The same parameters, under a graph of stock operators: the way to train fast on a GPU.
    fast = mxops.inline(net, mx.nd.array(train.images[:1], devices[0])) if args.inline else net
    if args.quantize:
        print(f"start: test accuracy {accuracy(fast, test, devices[0]):.2f}%", flush=True)
    parameters, epochs = net.collect_params(), args.epochs
    updates = max(epochs, 1) * steps
    warm_up = int(WARM_UP * updates) if args.quantize else 0
    schedule = mx.lr_scheduler.CosineScheduler(updates, base_lr=args.lr, warmup_steps=warm_up)
    adam = ResumableAdam(
        state.moments,
        learning_rate=args.lr,
        lr_scheduler=schedule,
        begin_num_update=len(state.history) * steps,
    )
    trainer = WaitingTrainer(parameters, adam, kvstore=store, update_on_kvstore=False)

    for epoch in range(len(state.history) + 1, epochs + 1):
        # Seeding each epoch makes a resumed run the same as one that never stopped.
        order = np.random.default_rng([args.seed, epoch]).permutation(len(train.labels))
        mx.random.seed(int(np.random.default_rng([args.seed, epoch, store.rank]).integers(2**31)))
        share = order[store.rank :: store.num_workers][: steps * args.batch_size]
        with tqdm(share.reshape(steps, -1), f"epoch {epoch}/{epochs}", leave=False) as batches:
            loss = train_epoch(fast, trainer, train, batches, devices, store.num_workers)
        score = accuracy(fast, test, devices[0])
        print(f"epoch {epoch}: loss {loss:.4f}, test accuracy {score:.2f}%", flush=True)
        state.history.append({"loss": loss, "accuracy": score})
        state.weights = {name: p.data(devices[0]) for name, p in parameters.items()}
        state.moments = adam.moments
        state.save(path)
    mxops.save(net, out / "model")
    if state.history:
        plot(state.history, out / "curves.png")
    written = "the checkpoint, the model and the curves" if state.history else "the model"
    print(f"Wrote {written} to {out}")


def gpu_list(text: str) -> list[int]:
    indices = [int(index) for index in text.split(",")]
    try:
        available = mx.context.num_gpus()
    except mx.MXNetError:
        available = 0
    if not all(0 <= index < available for index in indices):
        raise argparse.ArgumentTypeError(f"MXNet sees {available} GPUs, got {text}")
    return indices


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="MNIST-format IDX files; default: built-in digits")
    add_bits(parser, weight=2, act=2, grad=32)
    method = parser.add_mutually_exclusive_group().add_argument
    method("--learned-steps", action="store_true", help="in place of DoReFa's fixed levels")
    method(
        "--quantize",
        type=Path,
        metavar="DIR",
        help="start from the float run in DIR, with calibrated learned steps",
    )
    add("--epochs", type=count, help="default: 2, or 15 on the digits; half with --quantize")
    add("--batch-size", type=positive, help="per worker; default: 100, or 50 with --quantize")
    add("--lr", type=rate, default=3e-3, help="Adam's, before cosine decay")
    add("--seed", type=seed, default=1, metavar="N")
    add("--out", type=Path, default=Path("out/lowbit"), metavar="DIR")
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    add("--gpus", type=gpu_list, default=[], help="such as 0,1; default: the CPU")
    add(
        "--inline",
        action=argparse.BooleanOptionalAction,
        help="train through mxops.inline; default: with --gpus",
    )
    add("--kvstore", choices=("local", "device", "dist_sync"), default="local")
    args = parser.parse_args(argv)
    if args.epochs == 0 and not args.quantize:
        parser.error("--epochs must be at least 1, except with --quantize")
    if args.quantize and args.quantize.resolve() == args.out.resolve():
        parser.error("--out would replace the float run that --quantize names; give another")
    if args.epochs is None:
        args.epochs = (2 if args.data else 15) // (2 if args.quantize else 1)
    if args.batch_size is None:  # Half the epochs then have as many updates.
        args.batch_size = 50 if args.quantize else 100
    if args.inline is None:
        args.inline = bool(args.gpus)
    return args


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except (DataError, CheckpointError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
