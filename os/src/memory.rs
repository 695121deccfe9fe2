//! How much more memory this process can have.

use std::fs::read_to_string;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// The number after `name` in a file that has a name and a number on each line.
fn field(path: impl AsRef<Path>, name: &str) -> Option<u64> {
    let text = read_to_string(path).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    value.split_whitespace().next()?.parse().ok()
}

/// What is left under the limits of this process's control group and of those above it.
fn left_in_control_groups() -> Option<u64> {
    let groups = read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let left_in = |group: &Path| {
        let folder = Path::new("/sys/fs/cgroup").join(group);
        let limit = field(folder.join("memory.max"), "")?;
        // Cached files give way, so only anonymous memory counts.
        Some(limit.saturating_sub(field(folder.join("memory.stat"), "anon ")?))
    };
    Path::new(own).ancestors().filter_map(left_in).min()
}

fn left_under(resource: Resource, used: &str) -> Option<u64> {
    let limit = getrlimit(resource).current?;
    Some(limit.saturating_sub(1024 * field("/proc/self/status", used)?))
}

/// The least that the machine, a container and `ulimit` leave.
pub fn available_bytes() -> u64 {
    let limits = [
        field("/proc/meminfo", "MemAvailable:").map(|kibibytes| 1024 * kibibytes),
        left_in_control_groups(),
        left_under(Resource::As, "VmSize:"),
        left_under(Resource::Data, "VmData:"),
    ];
    limits.into_iter().flatten().min().unwrap_or(u64::MAX)
}
