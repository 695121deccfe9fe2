//! The kernels in the forms that NVIDIA's driver loads.

use std::sync::LazyLock;

/// The first generation of GPUs with programmatic dependent launch.
pub const DEPENDENT_LAUNCH_MAJOR: u32 = 9;

const PTX: &str = concat!(include_str!("../../kernels/kernels.ptx"), "\0");
const MULTICAST_PTX: &str = concat!(include_str!("../../kernels/multicast.ptx"), "\0");

/// The PTX has as comments the instructions that older GPUs lack. `build_cubins.py` does the same.
static PTX_FOR_SM_90: LazyLock<String> =
    LazyLock::new(|| PTX.replacen(".target sm_75", ".target sm_90", 1).replace("// sm_90: ", ""));

/// The driver reads a cubin's headers in place.
#[allow(unused_macros, reason = "only a release's build has cubins")]
macro_rules! aligned {
    ($path:literal) => {{
        #[repr(C, align(8))]
        struct Aligned<T: ?Sized>(T);
        static BYTES: &Aligned<[u8]> = &Aligned(*include_bytes!($path));
        &BYTES.0
    }};
}

/// Machine code, by compute capability: 90 stands for 9.0.
static CUBINS: &[(u32, &[u8])] = include!(concat!(env!("OUT_DIR"), "/kernels_cubins.rs"));
static MULTICAST_CUBINS: &[(u32, &[u8])] =
    include!(concat!(env!("OUT_DIR"), "/multicast_cubins.rs"));

/// The best first. A GPU runs the machine code of its own generation, and the driver takes many
/// seconds to compile the PTX.
pub fn for_gpu(major: u32, minor: u32) -> Vec<&'static [u8]> {
    let ptx = if major >= DEPENDENT_LAUNCH_MAJOR { &PTX_FOR_SM_90 } else { PTX };
    choose(CUBINS, ptx, major, minor)
}

/// The same for the kernels that reduce in NVLink's switches.
pub fn for_multicast(major: u32, minor: u32) -> Vec<&'static [u8]> {
    choose(MULTICAST_CUBINS, MULTICAST_PTX, major, minor)
}

fn choose(
    cubins: &[(u32, &'static [u8])],
    ptx: &'static str,
    major: u32,
    minor: u32,
) -> Vec<&'static [u8]> {
    let runs = |cubin: &&(u32, &[u8])| (10 * major..=10 * major + minor).contains(&cubin.0);
    let cubin = cubins.iter().filter(runs).max_by_key(|cubin| cubin.0);
    cubin.map(|cubin| cubin.1).into_iter().chain([ptx.as_bytes()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_line(major: u32, line: &str) -> bool {
        let images = for_gpu(major, 0);
        let ptx = String::from_utf8_lossy(images.last().unwrap());
        ptx.lines().any(|each| each.trim() == line)
    }

    /// A kernel that starts early without its wait would read its input too soon.
    #[test]
    fn only_gpus_with_dependent_launch_get_its_instructions() {
        for major in [7, 8, 9, 10, 12] {
            let is_recent = major >= DEPENDENT_LAUNCH_MAJOR;
            assert_eq!(has_line(major, "griddepcontrol.wait;"), is_recent);
            assert_eq!(has_line(major, ".target sm_90"), is_recent);
        }
    }
}
