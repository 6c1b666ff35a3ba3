//! Finds NVRTC's shared library: in the Python environment that mkml is installed in, or else on the machine.

use std::path::{Path, PathBuf};
use std::{env, fs, mem};

use libloading::Library;
use mkml_model::{Error, Result};

/// Each with its folder in NVIDIA's wheel. 12 comes first, since its code runs on the drivers of both.
const RELEASES: [(&str, &str); 2] =
    [("libnvrtc.so.12", "nvidia/cuda_nvrtc/lib"), ("libnvrtc.so.13", "nvidia/cu13/lib")];

pub(crate) fn load() -> Result<Library> {
    if let Some(path) = env::var_os("MKML_NVRTC").map(PathBuf::from) {
        return open(&path)
            .ok_or_else(|| Error::Device(format!("cannot load {}, which MKML_NVRTC names", path.display())));
    }
    let sites = site_packages();
    let in_wheels =
        RELEASES.iter().flat_map(|(name, folder)| sites.iter().map(move |site| site.join(folder).join(name)));
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).chain(["/usr/local/cuda".into()]);
    // A bare name is looked for on the library path.
    let folders =
        Vec::from_iter([PathBuf::new()].into_iter().chain(toolkits.map(|root| Path::new(&root).join("lib64"))));
    let on_the_machine = RELEASES.iter().flat_map(|(name, _)| folders.iter().map(move |folder| folder.join(name)));
    in_wheels.chain(on_the_machine).find_map(|path| open(&path)).ok_or_else(|| {
        Error::Device(
            "NVRTC, which compiles the kernels, was not found. Install mkml's wheel with its extra, as `mkml[cuda]`, or the \
             CUDA toolkit (12 or 13), or set MKML_NVRTC to a libnvrtc.so.12"
                .into(),
        )
    })
}

/// Where pip puts packages when it puts this program in `PREFIX/bin`. With `--target`, that is the prefix itself.
fn site_packages() -> Vec<PathBuf> {
    let program = env::current_exe().unwrap_or_default();
    let Some(prefix) = program.parent().filter(|folder| folder.ends_with("bin")).and_then(Path::parent) else {
        return Vec::new();
    };
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| starting_with(&prefix.join(lib), "python3"));
    let sites = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    sites.chain([prefix.into()]).collect()
}

fn open(path: &Path) -> Option<Library> {
    // SAFETY: loading NVRTC has no other effect.
    let library = unsafe { Library::new(path) }.ok()?;
    // NVRTC asks for this one by name alone when it compiles, and some releases do not look beside themselves.
    for builtins in starting_with(path.parent()?, "libnvrtc-builtins.so.") {
        // SAFETY: as above.
        mem::forget(unsafe { Library::new(builtins) });
    }
    Some(library)
}

fn starting_with(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(start.as_bytes()));
    let mut paths = Vec::from_iter(matching.map(|entry| entry.path()));
    paths.sort();
    paths
}
