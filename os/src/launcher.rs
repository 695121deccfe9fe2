//! The variables by which `torchrun`, `mpirun` and `srun` tell a process its rank.

/// Each launcher's variables for the rank, the number of ranks, and the rank within the machine.
pub const RANK_VARIABLES: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];

pub fn rank_and_size() -> Option<(u32, u32)> {
    let number = |name: &str| std::env::var(name).ok()?.trim().parse().ok();
    RANK_VARIABLES.iter().find_map(|names| number(names[0]).zip(number(names[1])))
}
