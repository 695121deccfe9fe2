//! A file for each view. Each turns a moment into a page.

mod channels;
mod diagnosis;
pub mod growth;
mod memory;
mod timeline;
mod topology;

pub use diagnosis::verdict;

use crate::page::{Page, Request};

#[derive(Clone, Copy, PartialEq)]
pub enum View {
    Memory,
    Channels,
    Topology,
    Timeline,
    Diagnosis,
}

impl View {
    pub const ALL: [Self; 5] =
        [Self::Memory, Self::Channels, Self::Topology, Self::Timeline, Self::Diagnosis];

    pub fn name(self) -> &'static str {
        ["Memory", "Channels", "Topology", "Timeline", "Diagnosis"][self as usize]
    }

    pub fn page(self, request: Request) -> Page {
        match self {
            Self::Memory => memory::page(request),
            Self::Channels => channels::page(request),
            Self::Topology => topology::page(request),
            Self::Timeline => timeline::page(request),
            Self::Diagnosis => diagnosis::page(request),
        }
    }
}
