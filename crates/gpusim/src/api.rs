//! The C entry points. Each trusts its pointers as far as the driver API's documentation lets it.
#![allow(non_snake_case)]

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::{array, mem, slice, thread};

use crate::{Code, Driver, Error, Geometry, Handle, Profile, Result, Swizzle, TensorMap};

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);
thread_local!(static HAS_CONTEXT: Cell<bool> = const { Cell::new(false) });

const PRIMARY_CONTEXT: Handle = usize::MAX;
const OVERLAP_ATTRIBUTE: u32 = 6;
const DYNAMIC_SHARED_ATTRIBUTE: u32 = 8;
const CARVEOUT_ATTRIBUTE: u32 = 9;
const EVENT_BLOCKING_SYNC: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const LEAST_PRIORITY: i32 = 0;
const GREATEST_PRIORITY: i32 = -5;
const HOST_MEMORY: u32 = 1;
const DEVICE_MEMORY: u32 = 2;
const UNKNOWN_CODE: u32 = 9999;

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    geometry: Geometry,
    stream: Handle,
    /// Each starts with its number, and has its value two words on.
    attributes: *const u32,
    attribute_count: u32,
}

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Plane {
    origin: [usize; 2],
    memory_type: u32,
    host: *mut u8,
    device: u64,
    array: Handle,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Copy2d {
    from: Plane,
    to: Plane,
    width: usize,
    height: usize,
}

/// Defines entry points that `$needs` gives a driver to.
macro_rules! entry_points {
    ($needs:ident, |$driver:ident| $($name:ident($($argument:ident: $kind:ty),*) => $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unused_variables, clippy::unit_arg)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> u32 {
            // SAFETY: the caller keeps to the driver API.
            let call = |$driver: &mut Driver| Ok(unsafe { $body });
            enter(stringify!($name), |driver| $needs(driver).and_then(call))
        }
    )*};
}

/// Makes a call under the driver's lock, and returns its status.
fn enter(name: &str, call: impl FnOnce(&mut Option<Driver>) -> Result<()>) -> u32 {
    let mut lock = DRIVER.lock().expect("a panic here aborts");
    let Err(Error { code, message }) = call(&mut lock) else { return 0 };
    if !message.is_empty() {
        eprintln!("gpusim: {name}: {message}");
    }
    let Some(driver) = lock.as_mut() else { return code as u32 };
    if mem::take(&mut driver.caller_hangs) {
        drop(lock);
        loop {
            thread::park();
        }
    }
    if driver.fault_is_unknown && code == Code::LaunchFailed { UNKNOWN_CODE } else { code as u32 }
}

fn started(driver: &mut Option<Driver>) -> Result<&mut Driver> {
    match driver {
        Some(driver) => Ok(driver),
        None => Ok(driver.insert(Driver::from_environment()?)),
    }
}

fn initialized(driver: &mut Option<Driver>) -> Result<&mut Driver> {
    driver.as_mut().ok_or_else(|| Code::NotInitialized.because("cuInit has not been called"))
}

fn in_context(driver: &mut Option<Driver>) -> Result<&mut Driver> {
    let driver = initialized(driver)?;
    require(HAS_CONTEXT.get(), Code::InvalidContext, "this thread has no current context")?;
    driver.check_healthy().map(|()| driver)
}

fn require(holds: bool, code: Code, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(code.because(otherwise)) }
}

fn only_device(ordinal: i32) -> Result<i32> {
    require(ordinal == 0, Code::InvalidDevice, "there is one device").map(|()| ordinal)
}

fn create_stream(driver: &mut Driver, flags: u32) -> Result<Handle> {
    require(flags == 1, Code::NotSupported, "only non-blocking streams are simulated")?;
    Ok(driver.create_stream())
}

fn padded<const N: usize>(values: &[impl Copy + Into<u64>], padding: u64) -> [u64; N] {
    array::from_fn(|index| values.get(index).map_or(padding, |&value| value.into()))
}

fn attribute(profile: Profile, number: u32) -> Result<u32> {
    match number {
        16 => Ok(profile.multiprocessors),
        38 => Ok(profile.l2_bytes()),
        75 => Ok(profile.architecture / 10),
        76 => Ok(profile.architecture % 10),
        81 => Ok(profile.multiprocessor_shared_bytes()),
        97 => Ok(profile.block_shared_bytes),
        _ => Err(Code::NotSupported.because(format!("attribute {number} is not simulated"))),
    }
}

entry_points! { started, |driver|
    cuInit(flags: u32) => require(flags == 0, Code::InvalidValue, "the flags must be 0")?;
    cuDriverGetVersion(out: *mut i32) => *out = driver.cuda_version;
}

entry_points! { initialized, |driver|
    cuDeviceGetCount(out: *mut i32) => *out = 1;
    cuDeviceGet(out: *mut i32, ordinal: i32) => *out = only_device(ordinal)?;
    cuDeviceGetAttribute(out: *mut u32, number: u32, device: i32) => *out = attribute(driver.profile(), number)?;
    cuDeviceGetName(out: *mut u8, capacity: i32, device: i32) => {
        let name = format!("NVIDIA {} (simulated)\0", driver.profile().name);
        require(name.len() as i32 <= capacity, Code::InvalidValue, "the name does not fit")?;
        out.copy_from(name.as_ptr(), name.len());
    };
    cuDevicePrimaryCtxRetain(out: *mut Handle, device: i32) => *out = only_device(device).map(|_| PRIMARY_CONTEXT)?;
    cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) => {
        only_device(device)?;
        require(matches!(flags, 0 | 1 | 2 | 4), Code::NotSupported, "only the scheduling flags are simulated")?
    };
    cuCtxSetCurrent(context: Handle) => HAS_CONTEXT.set(context == PRIMARY_CONTEXT);
}

entry_points! { in_context, |driver|
    cuCtxSynchronize() => driver.synchronize()?;
    cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) => {
        if let Some(least) = least.as_mut() {
            *least = LEAST_PRIORITY;
        }
        if let Some(greatest) = greatest.as_mut() {
            *greatest = GREATEST_PRIORITY;
        }
    };

    cuMemGetInfo_v2(free: *mut usize, total: *mut usize) => (*free, *total) = (driver.free_bytes(), driver.profile().memory_bytes);
    cuMemAlloc_v2(out: *mut u64, bytes: usize) => *out = driver.allocate(bytes)?;
    cuMemFree_v2(address: u64) => driver.free(address)?;
    cuMemHostAlloc(out: *mut *mut u8, bytes: usize, flags: u32) => *out = driver.allocate_pinned(bytes)?;
    cuMemFreeHost(start: usize) => driver.free_pinned(start)?;
    cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Handle) => driver.fill(to, bytes, value, stream)?;
    cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle) =>
        driver.upload(to, slice::from_raw_parts(from, bytes), stream)?;
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle) =>
        driver.download(slice::from_raw_parts_mut(to, bytes), from, stream)?;
    cuMemcpy2DAsync_v2(copy: *const Copy2d, stream: Handle) => {
        let Copy2d { from, to, width, height } = copy.read();
        let has_pitch = |plane: &Plane| (width..=Profile::MAX_PITCH as usize).contains(&plane.pitch);
        require(has_pitch(&from) && has_pitch(&to), Code::InvalidValue, "a pitch is below the width, or above the limit")?;
        require([from.origin, to.origin] == [[0; 2]; 2], Code::NotSupported, "only copies from the origin are simulated")?;
        for row in 0..height {
            let [from_offset, to_offset] = [row * from.pitch, row * to.pitch];
            match (from.memory_type, to.memory_type) {
                (HOST_MEMORY, DEVICE_MEMORY) =>
                    driver.upload(to.device + to_offset as u64, slice::from_raw_parts(from.host.add(from_offset), width), stream)?,
                (DEVICE_MEMORY, HOST_MEMORY) =>
                    driver.download(slice::from_raw_parts_mut(to.host.add(to_offset), width), from.device + from_offset as u64, stream)?,
                _ => return Err(Code::NotSupported.because("only copies between the host and the card are simulated")),
            }
        }
    };
    cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) =>
        driver.upload(to, slice::from_raw_parts(from, bytes), 0).and_then(|()| driver.synchronize_stream(0))?;
    cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) =>
        driver.download(slice::from_raw_parts_mut(to, bytes), from, 0).and_then(|()| driver.synchronize_stream(0))?;

    cuTensorMapEncodeTiled(
        out: *mut [u8; TensorMap::BYTES], element_type: u32, rank: u32, address: u64, sizes: *const u64,
        strides: *const u64, box_sizes: *const u32, steps: *const u32, interleave: u32, swizzle: u32,
        l2_promotion: u32, fill: u32
    ) => {
        require(driver.profile().architecture >= 90, Code::NotSupported, "tensor maps need sm_90")?;
        require(out.addr().is_multiple_of(TensorMap::ALIGNMENT), Code::InvalidValue, "the map must be aligned to 64")?;
        require(l2_promotion <= 3 && fill == 0, Code::InvalidValue, "there is no such promotion or fill for bytes")?;
        let is_plain = element_type == 0 && interleave == 0 && matches!(rank, 2 | 3);
        require(is_plain, Code::NotSupported, "only bytes in two or three dimensions are simulated")?;
        let rank = rank as usize;
        let is_dense = slice::from_raw_parts(steps, rank).iter().all(|&step| step == 1);
        require(is_dense, Code::NotSupported, "only element strides of 1 are simulated")?;
        let swizzle = Swizzle::ALL.get(swizzle as usize);
        *out = TensorMap {
            address,
            rank,
            sizes: padded(slice::from_raw_parts(sizes, rank), 1),
            strides: padded(slice::from_raw_parts(strides, rank - 1), 0),
            box_sizes: padded(slice::from_raw_parts(box_sizes, rank), 1),
            swizzle: *swizzle.ok_or_else(|| Code::InvalidValue.because("there is no such swizzle"))?,
        }.encode()?
    };

    cuModuleLoadData(out: *mut Handle, image: *const c_char) => *out = driver.load_module(CStr::from_ptr(image).to_bytes())?;
    cuModuleUnload(module: Handle) => driver.unload_module(module)?;
    cuModuleGetFunction(out: *mut Handle, module: Handle, name: *const c_char) =>
        *out = driver.function(module, &CStr::from_ptr(name).to_string_lossy())?;
    cuFuncSetAttribute(function: Handle, number: u32, value: i32) => match number {
        DYNAMIC_SHARED_ATTRIBUTE => driver.allow_shared_memory(function, value as u32)?,
        CARVEOUT_ATTRIBUTE => driver.prefer_carveout(function, value)?,
        _ => return Err(Code::NotSupported.because(format!("attribute {number} is not simulated"))),
    };
    cuOccupancyMaxActiveBlocksPerMultiprocessor(out: *mut u32, function: Handle, threads: u32, shared_bytes: usize) =>
        *out = driver.occupancy(function, threads, shared_bytes as u32)?;
    cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        dynamic_shared_bytes: u32, stream: Handle, arguments: *const *const u8, extra: usize
    ) => {
        require(extra == 0, Code::NotSupported, "`extra` is not simulated")?;
        let geometry = Geometry { grid: [grid_x, grid_y, grid_z], block: [block_x, block_y, block_z], dynamic_shared_bytes };
        driver.launch(function, geometry, stream, |index, out| out.as_mut_ptr().copy_from(*arguments.add(index), out.len()))?
    };
    cuLaunchKernelEx(config: *const LaunchConfig, function: Handle, arguments: *const *const u8, extra: usize) => {
        let LaunchConfig { geometry, stream, attributes, attribute_count } = *config;
        let only_overlaps = attribute_count == 0 || attribute_count == 1 && *attributes == OVERLAP_ATTRIBUTE;
        require(extra == 0 && only_overlaps, Code::NotSupported, "only programmatic stream serialization is simulated")?;
        let argument = |index, out: &mut [u8]| out.as_mut_ptr().copy_from(*arguments.add(index), out.len());
        if attribute_count == 1 && *attributes.add(2) != 0 {
            driver.launch_overlapping(function, geometry, stream, argument)?
        } else {
            driver.launch(function, geometry, stream, argument)?
        }
    };

    cuStreamCreate(out: *mut Handle, flags: u32) => *out = create_stream(driver, flags)?;
    cuStreamCreateWithPriority(out: *mut Handle, flags: u32, priority: i32) => *out = create_stream(driver, flags)?;
    cuStreamDestroy_v2(stream: Handle) => driver.destroy_stream(stream)?;
    cuStreamQuery(stream: Handle) => driver.query_stream(stream)?;
    cuStreamSynchronize(stream: Handle) => driver.synchronize_stream(stream)?;

    cuEventCreate(out: *mut Handle, flags: u32) => {
        let is_known = flags & !(EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING) == 0;
        require(is_known, Code::NotSupported, "only blocking and untimed events are simulated")?;
        *out = driver.create_event(flags & EVENT_DISABLE_TIMING == 0)
    };
    cuEventQuery(event: Handle) => driver.query_event(event)?;
    cuEventDestroy_v2(event: Handle) => driver.destroy_event(event)?;
    cuEventRecord(event: Handle, stream: Handle) => driver.record_event(event, stream)?;
    cuEventSynchronize(event: Handle) => driver.synchronize_event(event)?;
    cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle) =>
        *milliseconds = driver.instructions_between([start, end])? as f32 * 1e-6;

    cuStreamBeginCapture_v2(stream: Handle, mode: u32) => {
        require(mode == 1, Code::NotSupported, "only thread-local capture is simulated")?;
        driver.begin_capture(stream)?
    };
    cuStreamEndCapture(stream: Handle, out: *mut Handle) => *out = driver.end_capture(stream)?;
    cuGraphInstantiateWithFlags(out: *mut Handle, graph: Handle, flags: u64) => *out = driver.instantiate(graph)?;
    cuGraphUpload(graph: Handle, stream: Handle) => ();
    cuGraphLaunch(graph: Handle, stream: Handle) => driver.replay(graph, stream)?;
    cuGraphDestroy(graph: Handle) => driver.destroy_graph(graph)?;
    cuGraphExecDestroy(graph: Handle) => driver.destroy_graph(graph)?;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorName(code: u32, out: *mut *const c_char) -> u32 {
    let name = Code::name_of(code);
    // SAFETY: the caller keeps to the driver API.
    unsafe { *out = name.map_or(std::ptr::null(), CStr::as_ptr) };
    if name.is_some() { 0 } else { Code::InvalidValue as u32 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(code: u32, out: *mut *const c_char) -> u32 {
    // SAFETY: as above.
    unsafe { cuGetErrorName(code, out) }
}

/// NVRTC asks for the driver's private cache, and crashes if it cannot even ask.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(_table: usize, _id: usize) -> u32 {
    Code::NotSupported as u32
}
