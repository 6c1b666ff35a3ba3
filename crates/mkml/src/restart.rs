//! Starts the command again in place, when trying an optimization has cost it the GPU.
//!
//! The new process keeps the id, the arguments and the standard streams, so a supervisor or a pod sees one long start.

use std::env;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use mkml_cuda::LostContext;

const PORT_VARIABLE: &str = "MKML_RESTART_PORT";

static PORT: OnceLock<u16> = OnceLock::new();

/// Has a new process listen where this one does. With `--port 0`, clients already know the port that was picked.
pub fn keep_port(port: u16) {
    PORT.get_or_init(|| port);
}

/// The port of the process that this one has replaced.
pub fn kept_port() -> Option<u16> {
    env::var(PORT_VARIABLE).ok()?.parse().ok()
}

/// Returns only if it fails.
pub fn exec(lost: &LostContext) -> io::Error {
    let mut command = match env::current_exe() {
        Ok(program) => Command::new(program),
        Err(error) => return error,
    };
    command.args(env::args_os().skip(1)).env(LostContext::VARIABLE, &lost.handover);
    command.envs(PORT.get().map(|port| (PORT_VARIABLE, port.to_string())));
    command.exec()
}
