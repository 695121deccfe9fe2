//! The catalogue's GPUs by their PCI device ids.

const MODELS: &[(&str, &str)] = &[
    ("1db1", "v100-sxm2-16gb"),
    ("1db5", "v100-sxm2-32gb"),
    ("1eb8", "t4"),
    ("1e04", "rtx-2080-ti"),
    ("1e07", "rtx-2080-ti"),
    ("20b0", "a100-sxm-40gb"),
    ("20b2", "a100-sxm-80gb"),
    ("20f1", "a100-pcie-40gb"),
    ("2204", "rtx-3090"),
    ("2684", "rtx-4090"),
    ("26b9", "l40s"),
    ("2330", "h100-sxm"),
    ("2324", "h800"),
    ("2335", "h200"),
    ("2342", "gh200"),
    ("2901", "b200"),
    ("2941", "gb200"),
    ("738c", "mi100"),
    ("7408", "mi250x"),
    ("740c", "mi250x"),
    ("74a1", "mi300x"),
    ("74b5", "mi300x"),
    ("20b5", "a100-pcie-80gb"),
    ("20f3", "a800"),
    ("2331", "h100-pcie"),
    ("2321", "h100-nvl"),
    ("233b", "h200-nvl"),
    ("2329", "h20"),
    ("27b8", "l4"),
    ("26b5", "l40"),
    ("2236", "a10"),
    ("2235", "a40"),
    ("2230", "rtx-a6000"),
    ("26b1", "rtx-6000-ada"),
    ("2b85", "rtx-5090"),
    ("740f", "mi210"),
    ("74a0", "mi300a"),
    ("74a2", "mi308x"),
    ("74a5", "mi325x"),
];

/// `device` is four hexadecimal digits in lower case.
pub fn model(device: &str) -> Option<&'static str> {
    MODELS.iter().find(|(id, _)| *id == device).map(|(_, model)| *model)
}
