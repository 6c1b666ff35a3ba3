//! The driver's error codes, each with an explanation that a real driver would not give.

use std::ffi::CStr;

macro_rules! codes {
    ($($variant:ident = $number:literal $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code {
            $($variant = $number,)*
        }

        impl Code {
            pub(crate) fn name_of(number: u32) -> Option<&'static CStr> {
                match number {
                    0 => Some(c"CUDA_SUCCESS"),
                    $($number => Some($name),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    InvalidValue = 1 c"CUDA_ERROR_INVALID_VALUE",
    OutOfMemory = 2 c"CUDA_ERROR_OUT_OF_MEMORY",
    NotInitialized = 3 c"CUDA_ERROR_NOT_INITIALIZED",
    InvalidDevice = 101 c"CUDA_ERROR_INVALID_DEVICE",
    InvalidContext = 201 c"CUDA_ERROR_INVALID_CONTEXT",
    NoBinaryForGpu = 209 c"CUDA_ERROR_NO_BINARY_FOR_GPU",
    InvalidPtx = 218 c"CUDA_ERROR_INVALID_PTX",
    InvalidHandle = 400 c"CUDA_ERROR_INVALID_HANDLE",
    IllegalState = 401 c"CUDA_ERROR_ILLEGAL_STATE",
    NotFound = 500 c"CUDA_ERROR_NOT_FOUND",
    NotReady = 600 c"CUDA_ERROR_NOT_READY",
    IllegalAddress = 700 c"CUDA_ERROR_ILLEGAL_ADDRESS",
    LaunchOutOfResources = 701 c"CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
    MisalignedAddress = 716 c"CUDA_ERROR_MISALIGNED_ADDRESS",
    LaunchFailed = 719 c"CUDA_ERROR_LAUNCH_FAILED",
    NotSupported = 801 c"CUDA_ERROR_NOT_SUPPORTED",
    CaptureUnsupported = 900 c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
    CaptureInvalidated = 901 c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
}

#[derive(Clone, Debug)]
pub struct Error {
    pub code: Code,
    /// Empty if there is nothing new to say.
    pub message: String,
}

impl Code {
    pub(crate) fn because(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into() }
    }
}

impl Error {
    pub(crate) fn at(self, place: impl std::fmt::Display) -> Self {
        self.code.because(format!("{place}: {}", self.message))
    }
}

impl From<Code> for Error {
    fn from(code: Code) -> Self {
        code.because("")
    }
}
