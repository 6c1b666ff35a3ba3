//! Runs a few lines of PTX.

use gpusim::{Driver, Error, Geometry, Handle, Profile, Settings};

/// The body's first line is line 10. It finds a buffer in %rd0, its thread's word of that in %rd1, its thread in
/// %r0, the shared array in %r1, and its thread's word of that in %r2.
fn module(body: &str) -> String {
    format!(
        ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry planted(.param .u64 buffer) {{
        .reg .b32 %r<16>; .reg .b64 %rd<4>; .reg .pred %p<2>; .reg .b16 %h<2>;
        .shared .align 16 .b8 array[8192];
        ld.param.u64 %rd0, [buffer]; mov.u32 %r0, %tid.x;
        mad.wide.u32 %rd1, %r0, 4, %rd0;
        mov.u32 %r1, array; mad.lo.u32 %r2, %r0, 4, %r1;\n{body}\nret; }}"
    )
}

pub const THREADS: usize = 64;
pub const ONE_BLOCK: Geometry = Geometry { grid: [1, 1, 1], block: [THREADS as u32, 1, 1], dynamic_shared_bytes: 0 };

pub struct Rig {
    pub driver: Driver,
    pub stream: Handle,
    /// A word for each thread.
    pub buffer: u64,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Settings::new(Profile::A100))
    }

    pub fn with(settings: Settings) -> Self {
        let mut driver = Driver::new(settings).unwrap();
        Self { stream: driver.create_stream(), buffer: driver.allocate(4 * THREADS).unwrap(), driver }
    }

    pub fn load(&mut self, body: &str) -> Result<Handle, Error> {
        let module = self.driver.load_module(module(body).as_bytes())?;
        self.driver.function(module, "planted")
    }

    pub fn launch(&mut self, function: Handle, geometry: Geometry) -> Result<(), Error> {
        self.driver.launch(function, geometry, self.stream, |_, out| out.copy_from_slice(&self.buffer.to_le_bytes()))
    }

    pub fn words(&mut self) -> Result<[u32; THREADS], Error> {
        let mut words = [0; THREADS];
        self.driver.download(bytemuck::cast_slice_mut(&mut words), self.buffer, self.stream).map(|()| words)
    }

    pub fn run(&mut self, body: &str) -> Result<[u32; THREADS], Error> {
        let function = self.load(body)?;
        self.launch(function, ONE_BLOCK)?;
        self.words()
    }
}
