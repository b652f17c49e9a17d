# cython: language_level=3
"""Binds the C++ bridge and the kernel libraries, and passes the bridge's questions to Python."""

from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libcpp cimport bool as cbool
from libcpp.string cimport string
from libcpp.vector cimport vector
from posix.dlfcn cimport RTLD_LOCAL, RTLD_NOW, dlerror, dlopen, dlsym

import os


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
    void _reseed "mxops::NoiseStream::reseed"(uint64_t)

cdef extern from "host/bridge.h" namespace "mxops":
    ctypedef void* Kernel
    ctypedef void* const* Slots "void* const*"
    const int kSlots

    cdef cppclass Contract:
        string key
        vector[string] arguments
        vector[int] dependencies
        cbool compiled, keeps_shape, draws_noise

    cdef cppclass Launch:
        Kernel kernel
        vector[int] reads
        vector[int64_t] integers
        vector[double] reals
        cbool elementwise

    cdef cppclass Plan:
        vector[int] input_shape
        int dtype
        int64_t item_bytes, input_size, output_size
        vector[Launch] launches

    cdef cppclass Frontend:
        string (*describe)(Contract&) noexcept
        string (*infer_shape)(
            const Contract&, const vector[vector[int]]&, vector[int]&, vector[int]&
        ) noexcept
        string (*check_types)(const Contract&, const vector[int]&) noexcept
        string (*check_storage)(const Contract&, int) noexcept
        string (*plan)(const Contract&, cbool, Plan&) noexcept
        string (*compute)(const Contract&, const Plan&, cbool, Slots, const int*, uint64_t) noexcept

    void connect_frontend(const Frontend&)
    void _select_backend "mxops::select_backend"(string)
    int register_op_type(const char*)
    const void* _patch_hooks "mxops::patch_hooks"()

ctypedef Kernel (*FindKernel)(const char*, const char*) noexcept

# op_type -> class. It lives here because, like MXNet's registry, this module is never reloaded.
operators = {}

cdef object frontend = None
cdef void* custom_operator = NULL


cdef class KernelLibrary:
    cdef FindKernel find_kernel

    def __cinit__(self, path):
        cdef void* library = dlopen(os.fsencode(path), RTLD_NOW | RTLD_LOCAL)
        if library == NULL:
            raise ImportError(os.fsdecode(dlerror()))
        self.find_kernel = <FindKernel>dlsym(library, "mxops_find_kernel")

    def find(self, str name, str dtype):
        cdef Kernel kernel = self.find_kernel(name.encode(), dtype.encode())
        if kernel == NULL:
            raise LookupError(f"there is no kernel {name} for {dtype}")
        return <uintptr_t>kernel


cdef string explain(error) noexcept:
    text = str(error) if isinstance(error, (TypeError, ValueError)) else repr(error)
    return (text or repr(error)).encode(errors="backslashreplace")


cdef string describe(Contract& contract) noexcept with gil:
    try:
        answer = frontend.describe(contract.key)
        contract.arguments = [name.encode() for name in answer.arguments]
        contract.dependencies = answer.dependencies
        contract.compiled = answer.compiled
        contract.keeps_shape = answer.keeps_shape
        contract.draws_noise = answer.draws_noise
    except BaseException as error:
        return explain(error)


cdef string infer_shape(
    const Contract& contract,
    const vector[vector[int]]& known,
    vector[int]& input_shape,
    vector[int]& output_shape,
) noexcept with gil:
    try:
        (&input_shape)[0], (&output_shape)[0] = frontend.infer_shape(contract.key, known)
    except BaseException as error:
        return explain(error)


cdef string check_types(const Contract& contract, const vector[int]& dtypes) noexcept with gil:
    try:
        frontend.check_types(contract.key, dtypes)
    except BaseException as error:
        return explain(error)


cdef string check_storage(const Contract& contract, int storage_type) noexcept with gil:
    try:
        frontend.check_storage(contract.key, storage_type)
    except BaseException as error:
        return explain(error)


cdef string make_plan(const Contract& contract, cbool on_cpu, Plan& plan) noexcept with gil:
    cdef Launch launch
    try:
        answer = frontend.plan(contract.key, tuple(plan.input_shape), plan.dtype, on_cpu)
        plan.item_bytes = answer.item_bytes
        plan.input_size = answer.input_size
        plan.output_size = answer.output_size
        for kernel, reads, source in answer.launches:
            launch.kernel = <Kernel><uintptr_t>kernel
            launch.reads = reads
            launch.integers = source.integers
            launch.reals = source.reals
            launch.elementwise = source.elementwise
            plan.launches.push_back(launch)
    except BaseException as error:
        return explain(error)


cdef object share(void* array):
    cdef void* copy = NULL
    if array != NULL:
        MXShallowCopyNDArray(array, &copy)
    return <uintptr_t>copy


cdef string compute(
    const Contract& contract,
    const Plan& plan,
    cbool backward,
    Slots slots,
    const int* requests,
    uint64_t seed,
) noexcept with gil:
    cdef size_t targets = contract.arguments.size() if backward else 1
    try:
        frontend.compute(
            contract.key,
            tuple(plan.input_shape),
            backward,
            [share(slots[i]) for i in range(kSlots)],
            [requests[i] for i in range(targets)],
            seed,
        )
    except BaseException as error:
        return explain(error)


def connect(answers):
    global frontend
    frontend = answers
    cdef Frontend questions
    questions.describe = describe
    questions.infer_shape = infer_shape
    questions.check_types = check_types
    questions.check_storage = check_storage
    questions.plan = make_plan
    questions.compute = compute
    connect_frontend(questions)
    NNGetOpHandle("Custom", &custom_operator)


def register(str op_type):
    return register_op_type(op_type.encode())


def select_backend(str name):
    _select_backend(name.encode())


def cpu_supports(str instruction_set):
    return _cpu_supports(instruction_set.encode())


def follow_host_threads(int limit):
    _follow_host_threads(limit)


def kernel_threads():
    return _kernel_threads()


def reseed(uint64_t seed):
    _reseed(seed)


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


def invoke(tuple inputs, dict attributes):
    cdef vector[void*] handles
    for array in inputs:
        handles.push_back(<void*><uintptr_t>array.handle.value)
    return <uintptr_t>push(handles, NULL, attributes)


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
