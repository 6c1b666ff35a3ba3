//! NVRTC 12 or 13, whichever the machine has. cudarc's binding would look for only one of them.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use libloading::Library;
use mkml_kernels::INCLUDES;
use mkml_model::{Error, Result};

use crate::nvrtc_library;
use crate::variant::Variant;

type Program = *mut c_void;
type Strings = *const *const c_char;

/// Without contraction, a kernel rounds exactly where its source says, and so as the CPU does.
pub(crate) const OPTIONS: [&str; 2] = ["--std=c++17", "--fmad=false"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Output {
    Cubin,
    Ptx,
}

pub(crate) struct Nvrtc {
    library: Library,
    pub version: String,
    /// The major and minor version.
    pub release: (i32, i32),
    architectures: Vec<c_int>,
}

/// Calls a function of the library, whose parameter types are given with the arguments.
macro_rules! call {
    ($library:expr, $name:expr $(, $argument:expr => $kind:ty)*) => {
        match $library.get::<unsafe extern "C" fn($($kind),*) -> c_int>($name).map(|function| function($($argument),*)) {
            Ok(0) => Ok(()),
            Ok(code) => Err(Error::Device(format!("{} failed with code {code}", $name))),
            Err(error) => Err(Error::Device(format!("NVRTC lacks {}: {error}", $name))),
        }
    };
}

impl Nvrtc {
    pub fn find() -> Result<Self> {
        let library = nvrtc_library::load()?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the types are those of nvrtc.h, and the list has the length that it asked for.
        unsafe {
            call!(library, "nvrtcVersion", &mut major => *mut c_int, &mut minor => *mut c_int)?;
            call!(library, "nvrtcGetNumSupportedArchs", &mut count => *mut c_int)?;
            let mut architectures = vec![0; count as usize];
            call!(library, "nvrtcGetSupportedArchs", architectures.as_mut_ptr() => *mut c_int)?;
            Ok(Self { library, version: format!("{major}.{minor}"), release: (major, minor), architectures })
        }
    }

    /// The newest architecture that it knows and that a card can run.
    pub fn architecture_for(&self, card: u32) -> u32 {
        self.architectures.iter().map(|&known| known as u32).filter(|&known| known <= card).max().unwrap_or(card)
    }

    pub fn compile(&self, variant: &Variant, architecture: u32, output: Output) -> Result<Vec<u8>> {
        let kind = if output == Output::Cubin { "sm" } else { "compute" };
        let target = format!("--gpu-architecture={kind}_{}", variant.target(architecture));
        let macros = variant.macros.iter().map(|(name, value)| format!("-D{name}={value}"));
        let options = CStrings::new(OPTIONS.map(String::from).into_iter().chain([target]).chain(macros));
        let source = CStrings::new([variant.source.text, variant.source.file]);
        let headers = CStrings::new(INCLUDES.iter().map(|header| header.text));
        let names = CStrings::new(INCLUDES.iter().map(|header| header.file));
        let mut program = ptr::null_mut();
        // SAFETY: the types are those of nvrtc.h, and the strings outlive the program.
        unsafe {
            call!(self.library, "nvrtcCreateProgram", &mut program => *mut Program, source.pointers[0] => *const c_char,
                source.pointers[1] => *const c_char, INCLUDES.len() as c_int => c_int,
                headers.pointers.as_ptr() => Strings, names.pointers.as_ptr() => Strings)?;
            let compiled = call!(self.library, "nvrtcCompileProgram", program => Program,
                options.pointers.len() as c_int => c_int, options.pointers.as_ptr() => Strings);
            let image = match compiled {
                Ok(()) => self.fetch(program, if output == Output::Cubin { "nvrtcGetCUBIN" } else { "nvrtcGetPTX" }),
                Err(error) => self.fetch(program, "nvrtcGetProgramLog").and_then(|log| {
                    let log = String::from_utf8_lossy(&log);
                    Err(Error::Device(format!("cannot compile {variant}: {error}\n{}", log.trim_end_matches('\0'))))
                }),
            };
            call!(self.library, "nvrtcDestroyProgram", &mut program => *mut Program).and(image)
        }
    }

    /// # Safety
    /// The program must be alive.
    unsafe fn fetch(&self, program: Program, getter: &str) -> Result<Vec<u8>> {
        let (mut size, size_getter) = (0, format!("{getter}Size"));
        // SAFETY: each of these getters has a twin that gives the size.
        unsafe {
            call!(self.library, size_getter.as_str(), program => Program, &mut size => *mut usize)?;
            let mut bytes = vec![0; size];
            call!(self.library, getter, program => Program, bytes.as_mut_ptr() => *mut u8).map(|()| bytes)
        }
    }
}

struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new(texts: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        let owners: Vec<_> = texts.into_iter().map(|text| CString::new(text).expect("our own text")).collect();
        Self { pointers: owners.iter().map(|owner| owner.as_ptr()).collect(), _owners: owners }
    }
}
