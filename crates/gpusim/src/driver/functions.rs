//! Modules, and launches within the card's limits.

use std::sync::Arc;

use super::{Driver, Handle};
use crate::injection::Fault;
use crate::ptx::{self, Kernel};
use crate::queue::{Action, Launch};
use crate::{Code, Geometry, Profile, Result};

pub(super) struct Function {
    kernel: Arc<Kernel>,
    max_dynamic_shared_bytes: u32,
    /// Whether its PTX has the words that the injection asks for.
    is_targeted: bool,
}

impl Driver {
    pub fn load_module(&mut self, image: &[u8]) -> Result<Handle> {
        self.forbid_capture()?;
        let text = str::from_utf8(image).ok().filter(|text| !text.starts_with("\x7fELF"));
        // A program that offers a cubin goes on to offer its PTX.
        let text = text.ok_or(Code::NoBinaryForGpu)?;
        let is_targeted = self.injection.as_ref().is_some_and(|injection| injection.targets_module(text));
        let mut functions = Vec::new();
        for kernel in ptx::load(text, self.profile().architecture)? {
            let max_dynamic_shared_bytes = Profile::DEFAULT_SHARED_BYTES
                .checked_sub(kernel.static_shared_bytes)
                .ok_or_else(|| Code::InvalidPtx.because(format!("{} declares too much shared memory", kernel.name)))?;
            let handle = self.new_handle();
            let function = Function { kernel: kernel.into(), max_dynamic_shared_bytes, is_targeted };
            functions.push(self.functions.insert(handle, function));
        }
        let handle = self.new_handle();
        Ok(self.modules.insert(handle, functions))
    }

    pub(crate) fn unload_module(&mut self, module: Handle) -> Result<()> {
        self.synchronize()?;
        self.modules.remove(module)?.into_iter().try_for_each(|function| self.functions.remove(function).map(drop))
    }

    pub fn function(&mut self, module: Handle, name: &str) -> Result<Handle> {
        let found = self.modules.get(module)?.iter().find(|handle| self.functions.0[handle].kernel.name == name);
        found.copied().ok_or_else(|| Code::NotFound.because(format!("the module has no kernel {name}")))
    }

    pub fn allow_shared_memory(&mut self, function: Handle, bytes: u32) -> Result<()> {
        let (most, function) = (self.profile().block_shared_bytes, self.functions.get(function)?);
        if bytes.saturating_add(function.kernel.static_shared_bytes) > most {
            return Err(Code::InvalidValue.because(format!("a block of this card has {most} bytes of shared memory")));
        }
        function.max_dynamic_shared_bytes = bytes;
        Ok(())
    }

    /// There is no L1 to trade against, so the preference is only checked.
    pub(crate) fn prefer_carveout(&mut self, function: Handle, percent: i32) -> Result<()> {
        self.functions.get(function)?;
        if !(-1..=100).contains(&percent) {
            return Err(Code::InvalidValue.because("a carveout is a percentage, or -1 for the default"));
        }
        Ok(())
    }

    /// By threads and shared memory alone: PTX does not say how many registers a kernel will take.
    pub(crate) fn occupancy(&mut self, function: Handle, threads: u32, dynamic_shared_bytes: u32) -> Result<u32> {
        let (profile, kernel) = (self.profile(), &self.functions.get(function)?.kernel);
        let shared_bytes = kernel.static_shared_bytes + dynamic_shared_bytes + 1024;
        Ok((profile.multiprocessor_threads / threads.max(64)).min((profile.block_shared_bytes + 1024) / shared_bytes))
    }

    /// `argument` is given each parameter's index, and the bytes to fill.
    pub fn launch(
        &mut self,
        function: Handle,
        geometry: Geometry,
        stream: Handle,
        argument: impl Fn(usize, &mut [u8]),
    ) -> Result<()> {
        let launch = self.prepare(function, geometry, false, argument)?;
        self.enqueue(stream, Action::Launch(launch))
    }

    /// A programmatic dependent launch: the kernel may start before earlier ones have finished.
    pub fn launch_overlapping(
        &mut self,
        function: Handle,
        geometry: Geometry,
        stream: Handle,
        argument: impl Fn(usize, &mut [u8]),
    ) -> Result<()> {
        if self.profile().architecture < 90 {
            return Err(Code::NotSupported.because("overlap needs sm_90"));
        }
        let launch = self.prepare(function, geometry, true, argument)?;
        self.enqueue(stream, Action::Launch(launch))
    }

    fn prepare(
        &mut self,
        function: Handle,
        geometry: Geometry,
        overlaps: bool,
        argument: impl Fn(usize, &mut [u8]),
    ) -> Result<Launch> {
        let Function { kernel, max_dynamic_shared_bytes, is_targeted } = self.functions.get(function)?;
        let (Geometry { grid, block, dynamic_shared_bytes }, threads) = (geometry, geometry.threads());
        let within =
            |sizes: [u32; 3], most: [u32; 3]| sizes.iter().zip(most).all(|(size, most)| (1..=most).contains(size));
        let rules = [
            (within(grid, [i32::MAX as u32, 65_535, 65_535]), "the grid is empty or too large"),
            (within(block, [1024, 1024, 64]), "the block is empty or too large"),
            (
                threads <= kernel.max_threads.unwrap_or(Profile::BLOCK_THREADS) as usize,
                "the block has too many threads",
            ),
            (kernel.required_threads.is_none_or(|count| count as usize == threads), "the block differs from .reqntid"),
            (dynamic_shared_bytes <= *max_dynamic_shared_bytes, "that much shared memory needs an opt-in"),
        ];
        if let Some((_, problem)) = rules.into_iter().find(|(holds, _)| !holds) {
            return Err(Code::InvalidValue.because(format!("kernel {}: {problem}, in {geometry:?}", kernel.name)));
        }
        let injection = self.injection.as_ref().filter(|_| *is_targeted);
        let fault = injection.and_then(|injection| injection.fault_of(geometry, overlaps));
        if fault == Some(Fault::Error) {
            return Err(Code::LaunchOutOfResources.because(format!("kernel {}: an injected error", kernel.name)));
        }
        let mut parameters = vec![0xff; kernel.parameters.last().map_or(0, |last| last.end)];
        for (index, place) in kernel.parameters.iter().enumerate() {
            argument(index, &mut parameters[place.clone()]);
        }
        Ok(Launch { kernel: kernel.clone(), geometry, parameters, overlaps, fault })
    }
}
