//! How the GPUs of a node are joined.

use ringwright_types::impl_names;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize
)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
pub enum Interconnect {
    #[strum(to_string = "nvswitch")]
    NvSwitch,
    #[strum(to_string = "nvlink-mesh")]
    NvlinkMesh,
    /// Small meshes of neighbouring cards, with PCIe between them.
    #[strum(to_string = "nvlink-bridge")]
    NvlinkBridge,
    #[strum(to_string = "cube-mesh")]
    CubeMesh,
    #[strum(to_string = "xgmi")]
    Xgmi,
    #[strum(to_string = "xelink")]
    XeLink,
    #[strum(to_string = "pcie-switch")]
    PcieSwitch,
    #[strum(to_string = "pcie")]
    Pcie,
}

impl_names!(Interconnect, "interconnect");

impl Interconnect {
    /// Whether GPUs have links of their own, beside PCIe.
    pub fn is_fast(self) -> bool {
        !matches!(self, Self::Pcie | Self::PcieSwitch)
    }
}
