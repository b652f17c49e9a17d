"""Runs train_lowbit.py so that the second worker is slow to fetch its first weight."""

import time

import mxops  # noqa: F401

import mxnet as mx

import train_lowbit


class Slow(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        time.sleep(2)


@mx.operator.register("slow")
class SlowProp(mx.operator.CustomOpProp):
    def create_operator(self, ctx, in_shapes, in_dtypes):
        return Slow()


def late_broadcast(store, key, value, out):
    store.init(key, value)
    if (store.rank, key) == (1, 0):
        # The pulls of one key take turns, so this holds up the real one.
        store.pull(key, mx.nd.Custom(mx.nd.zeros(value.shape), op_type="slow"))
    store.pull(key, out)


if __name__ == "__main__":
    mx.kv.KVStore.broadcast = late_broadcast
    train_lowbit.main()
