//! Where this process's devices are.

use ringwright_engine::topology::Location;
use ringwright_os::machine;

pub fn location_of(device: u128) -> Location {
    Location { node: machine::node_id(), process: machine::unique_process_id(), device }
}
