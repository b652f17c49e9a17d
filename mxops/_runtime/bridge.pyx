# cython: language_level=3
"""Binds the C++ bridge and the kernel libraries, and passes the bridge's questions to Python."""

from cpython.exc cimport PyErr_SetObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libcpp cimport bool as cbool
from libcpp.memory cimport make_shared, shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector
from posix.dlfcn cimport RTLD_LOCAL, RTLD_NOW, dlerror, dlopen, dlsym

import os
import threading

from mxnet.base import get_last_ffi_error


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*)(void*) except -1, void*)

cdef extern from "mxnet/c_api.h" nogil:
    int MXImperativeInvoke(void*, int, void**, int*, void***, int, const char**, const char**)
    int MXNDArrayFree(void*)
    int MXNDArrayFromDLPackEx(void*, cbool, void**)
    int MXNDArrayWaitToRead(void*)
    int MXShallowCopyNDArray(void*, void**)

cdef extern from "nnvm/c_api.h":
    int NNGetOpHandle(const char*, void**)

cdef extern from "dlpack/dlpack.h":
    ctypedef enum DLDeviceType:
        kDLCPU

    ctypedef struct DLContext:
        DLDeviceType device_type

    ctypedef struct DLDataType:
        unsigned char code, bits
        unsigned short lanes

    ctypedef struct DLTensor:
        void* data
        DLContext ctx
        int ndim
        DLDataType dtype
        int64_t* shape

    cdef cppclass DLManagedTensor:
        DLTensor dl_tensor

cdef extern from "simd/cpu.h" namespace "mxops":
    cbool _cpu_supports "mxops::cpu_supports"(string)

cdef extern from "host/instance.h" namespace "mxops":
    int _kernel_threads "mxops::kernel_threads"()
    void _follow_host_threads "mxops::follow_host_threads"(int)
    void _reseed "mxops::NoiseStream::reseed"(uint64_t, cbool)

cdef extern from "host/bridge.h" namespace "mxops":
    const int kSeedSlot

    cdef cppclass Call

    cdef cppclass Kernel:
        void (*run)(const Call&) noexcept
        const char* declaration
        const char* kinds

    cdef cppclass Spec:
        cbool has_rank
        vector[int] shape
        int dtype

    cdef cppclass Contract:
        string key
        vector[string] arguments
        vector[int] dependencies
        cbool compiled, draws_noise, observes

    cdef cppclass Launch:
        void (*kernel)(const Call&) noexcept
        vector[int] reads, writes
        vector[int64_t] arguments
        int64_t scratch_bytes
        cbool elementwise

    cdef cppclass View:
        int slot
        vector[int64_t] shape

    cdef cppclass CachedGraph

    cdef cppclass Pass:
        vector[Launch] launches
        shared_ptr[CachedGraph] graph
        string refusal

    cdef struct Layout:
        int dtype
        vector[int] shape
        int64_t size, bytes

    cdef cppclass Plan:
        vector[Layout] layouts
        cbool compiled
        Pass forward, backward

    cdef cppclass Frontend:
        string (*describe)(Contract&) noexcept
        string (*infer)(const Contract&, vector[Spec]&) noexcept
        string (*check_storage)(const Contract&, int) noexcept
        string (*plan)(const Contract&, const vector[Spec]&, cbool, Plan&) noexcept
        string (*observe)(const Contract&, cbool, void*) noexcept

    void connect_frontend(const Frontend&)
    void _select_setting "mxops::select_setting"(string)
    int register_op_type(const char*)
    void* _call_at_once "mxops::call_at_once"(string, vector[void*]&) except + nogil
    const void* _patch_hooks "mxops::patch_hooks"()

ctypedef const Kernel* (*FindKernel)(const char*, const char*) noexcept

SEED_SLOT = kSeedSlot

cdef object frontend = None
cdef void* custom_operator = NULL
# Like MXNet's registry, and unlike Python's modules, this one is never loaded again.
cdef set registered = set()


cdef class KernelLibrary:
    cdef FindKernel find_kernel

    def __cinit__(self, path):
        cdef void* library = dlopen(os.fsencode(path), RTLD_NOW | RTLD_LOCAL)
        if library == NULL:
            raise ImportError(os.fsdecode(dlerror()))
        self.find_kernel = <FindKernel>dlsym(library, "mxops_find_kernel")

    def find(self, str name, str dtype):
        cdef const Kernel* kernel = self.find_kernel(name.encode(), dtype.encode())
        if kernel == NULL:
            raise LookupError(f"there is no kernel {name} for {dtype}")
        return <uintptr_t>kernel, kernel.declaration.decode(), kernel.kinds.decode()


cdef int raise_again(void* error) except -1:
    PyErr_SetObject(type(<object>error), <object>error)
    Py_DECREF(<object>error)
    return -1


cdef string explain(error) noexcept:
    # Ctrl-C can't pass through MXNet, so it is raised again once Python has the thread back.
    if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
        Py_INCREF(error)
        Py_AddPendingCall(raise_again, <void*>error)
        return b"interrupted"
    text = str(error) if isinstance(error, (TypeError, ValueError)) else repr(error)
    return (text or repr(error)).encode(errors="backslashreplace")


cdef string describe(Contract& contract) noexcept with gil:
    try:
        answer = frontend.describe(contract.key)
        contract.arguments = [name.encode() for name in answer.arguments]
        contract.dependencies = answer.dependencies
        contract.compiled = answer.compiled
        contract.draws_noise = answer.draws_noise
        contract.observes = answer.observes
    except BaseException as error:
        return explain(error)


cdef list listed(const vector[Spec]& specs):
    return [
        (specs[i].shape if specs[i].has_rank else None, specs[i].dtype) for i in range(specs.size())
    ]


cdef string infer(const Contract& contract, vector[Spec]& specs) noexcept with gil:
    try:
        for i, (shape, dtype) in enumerate(frontend.infer(contract.key, listed(specs))):
            specs[i].has_rank = shape is not None
            specs[i].shape = shape or ()
            specs[i].dtype = dtype
    except BaseException as error:
        return explain(error)


cdef string check_storage(const Contract& contract, int storage_type) noexcept with gil:
    try:
        frontend.check_storage(contract.key, storage_type)
    except BaseException as error:
        return explain(error)


cdef vector[View] views(pairs) except *:
    cdef vector[View] result = vector[View](len(pairs))
    for i, (slot, shape) in enumerate(pairs):
        result[i].slot = slot
        result[i].shape = shape
    return result


cdef fill_pass(Pass& target, source):
    cdef Launch launch
    for each in source.launches:
        launch.kernel = (<Kernel*><uintptr_t>each.kernel).run
        launch.reads = each.reads
        launch.writes = each.writes
        launch.arguments = each.arguments
        launch.scratch_bytes = each.scratch_bytes
        launch.elementwise = each.elementwise
        target.launches.push_back(launch)
    if source.graph is not None:
        target.graph = make_shared[CachedGraph](
            <string>source.graph.json.encode(),
            views(source.graph.feeds),
            views(source.graph.results),
        )
    target.refusal = <string>source.refusal.encode()


cdef string make_plan(
    const Contract& contract, const vector[Spec]& inputs, cbool on_cpu, Plan& plan
) noexcept with gil:
    try:
        answer = frontend.plan(contract.key, listed(inputs), on_cpu)
        plan.layouts = [layout._asdict() for layout in answer.layouts]
        plan.compiled = answer.compiled
        fill_pass(plan.forward, answer.forward)
        fill_pass(plan.backward, answer.backward)
    except BaseException as error:
        return explain(error)


cdef string observe(const Contract& contract, cbool backward, void* array) noexcept with gil:
    cdef void* shared = NULL
    MXShallowCopyNDArray(array, &shared)
    try:
        frontend.observe(contract.key, backward, <uintptr_t>shared)
    except BaseException as error:
        return explain(error)


def connect(answers):
    global frontend
    frontend = answers
    cdef Frontend questions
    questions.describe = describe
    questions.infer = infer
    questions.check_storage = check_storage
    questions.plan = make_plan
    questions.observe = observe
    connect_frontend(questions)
    NNGetOpHandle("Custom", &custom_operator)


def register(str op_type):
    if op_type in registered:
        return 0
    registered.add(op_type)
    return register_op_type(op_type.encode())


def select_setting(str text):
    _select_setting(text.encode())


def cpu_supports(str instruction_set):
    return _cpu_supports(instruction_set.encode())


def follow_host_threads(int limit):
    _follow_host_threads(limit)


def kernel_threads():
    return _kernel_threads()


def reseed(uint64_t seed, cbool chosen_by_user):
    _reseed(seed, chosen_by_user)


def patch_hooks():
    return <uintptr_t>_patch_hooks()


cdef void* push(vector[void*]& inputs, void* output, dict attributes) except? NULL:
    cdef vector[string] texts
    cdef vector[const char*] names, values
    for name, value in attributes.items():
        if "\0" in value:
            return NULL
        texts.push_back(name.encode())
        texts.push_back(value.encode(errors="surrogateescape"))
    for i in range(texts.size() // 2):
        names.push_back(texts[2 * i].c_str())
        values.push_back(texts[2 * i + 1].c_str())

    cdef int output_count = output != NULL
    cdef void** outputs = &output if output != NULL else NULL
    cdef int status
    with nogil:
        status = MXImperativeInvoke(
            custom_operator, inputs.size(), inputs.data(), &output_count, &outputs,
            names.size(), names.data(), values.data(),
        )
    return outputs[0] if status == 0 else NULL


cdef vector[void*] handles_of(tuple arrays) except *:
    cdef vector[void*] handles
    for array in arrays:
        handles.push_back(<void*><uintptr_t>array.handle.value)
    return handles


def invoke(tuple inputs, dict attributes):
    cdef vector[void*] handles = handles_of(inputs)
    return <uintptr_t>push(handles, NULL, attributes)


def call_at_once(string description, tuple inputs):
    cdef vector[void*] handles = handles_of(inputs)
    cdef void* output
    cdef int status
    for handle in handles:
        with nogil:
            status = MXNDArrayWaitToRead(handle)
        if status != 0:
            raise get_last_ffi_error()
    with nogil:
        output = _call_at_once(description, handles)
    return <uintptr_t>output


cdef void* borrow(array) except? NULL:
    cdef vector[int64_t] shape = array.shape
    cdef vector[DLManagedTensor] zeroed = vector[DLManagedTensor](1)
    cdef DLTensor* tensor = &zeroed[0].dl_tensor
    tensor.data = <void*><uintptr_t>array.ctypes.data
    tensor.ctx.device_type = kDLCPU
    tensor.ndim = shape.size()
    tensor.shape = shape.data()
    tensor.dtype.code = "iuf".index(array.dtype.kind)
    tensor.dtype.bits = 8 * array.itemsize
    tensor.dtype.lanes = 1
    cdef void* handle = NULL
    MXNDArrayFromDLPackEx(zeroed.data(), True, &handle)
    return handle


def invoke_on_buffers(list inputs, output, dict attributes):
    # No Python runs between the push and the wait, so Ctrl-C can't free what the kernel uses.
    cdef vector[void*] handles
    cdef void* result = NULL
    cdef int status = -1
    try:
        result = borrow(output)
        for array in inputs:
            handles.push_back(borrow(array))
            if result == NULL or handles.back() == NULL:
                return status
        if push(handles, result, attributes) != NULL:
            with nogil:
                status = MXNDArrayWaitToRead(result)
        return status
    finally:
        handles.push_back(result)
        for handle in handles:
            MXNDArrayFree(handle)
