"""Python CustomOps such as a user might have beside ours."""

import mxops  # noqa: F401

import mxnet as mx


class Double(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        mx.random.seed(0)  # mxops watches this call, and must not wait in it here.
        self.assign(out_data[0], req[0], 2 * in_data[0].asnumpy())

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], 2 * out_grad[0])


class Failing(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        raise RuntimeError("the user's own mistake")


@mx.operator.register("users_double")
class DoubleProp(mx.operator.CustomOpProp):
    def create_operator(self, ctx, in_shapes, in_dtypes):
        return Double()


@mx.operator.register("users_failing")
class FailingProp(mx.operator.CustomOpProp):
    def create_operator(self, ctx, in_shapes, in_dtypes):
        return Failing()


def double(x):
    module = mx.sym if isinstance(x, mx.sym.Symbol) else mx.nd
    return module.Custom(x, op_type="users_double")
