//! How much memory this process may use.

use std::fs;

/// The machine's memory or the cgroup's limit, whichever is less. `None` where neither can be read.
pub fn host_bytes() -> Option<u64> {
    let machine = fs::read_to_string("/proc/meminfo").ok().and_then(|info| {
        let kilobytes = info.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"))?;
        Some(kilobytes.trim().parse::<u64>().ok()? * 1024)
    });
    let cgroups = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    cgroups.into_iter().filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok()).chain(machine).min()
}
