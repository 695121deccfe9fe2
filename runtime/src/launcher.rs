//! What `torchrun`, `srun` and `mpirun` tell a process of its place in the job.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use ringwright_os::launcher::RANK_VARIABLES;

use crate::{CommunicatorId, Error, Result};

/// What a job's processes know and other jobs' do not.
const JOB_NAMES: [&str; 6] = [
    "RINGWRIGHT_SECRET",
    "TORCHELASTIC_RUN_ID",
    "OMPI_MCA_orte_precondition_transports",
    "PMIX_NAMESPACE",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
];
const ADDRESS: &str = "RINGWRIGHT_ADDRESS";
const FIRST_PORT: u16 = 20_000;

/// This process's place in a job that a launcher has started.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct Launcher {
    /// This process's rank.
    pub rank: u32,
    /// The number of processes.
    pub ranks: u32,
    /// Its rank among those of this machine, which is usually its GPU.
    pub local_rank: u32,
    /// Where rank 0 hands the id out.
    address: String,
    secret: [u8; 32],
}

/// The first of a list such as `node[03-07,9],other`.
fn first_host(list: &str) -> String {
    match list.split(',').next().unwrap_or("").split_once('[') {
        Some((prefix, numbers)) => {
            prefix.to_owned() + numbers.split(['-', ']']).next().unwrap_or("")
        }
        None => list.split(',').next().unwrap_or("").into(),
    }
}

impl Launcher {
    /// `None` if no launcher has started this process.
    pub fn from_env() -> Result<Option<Self>> {
        Self::read(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// The rank and the number of ranks, also where nothing says how to reach the others.
    pub fn rank_and_size() -> Option<(u32, u32)> {
        ringwright_os::launcher::rank_and_size()
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_set = |name: &&str| variable(name).is_some();
        let Some(names) = RANK_VARIABLES.iter().find(|names| names[..2].iter().all(is_set)) else {
            return Ok(None);
        };
        let number = |name: &str| {
            let parse = |text: String| {
                text.trim()
                    .parse::<u32>()
                    .map_err(|_| Error::Invalid(format!("{name} is {text:?}, which is no number")))
            };
            variable(name).map(parse).transpose()
        };
        let rank = number(names[0])?.unwrap_or(0);
        let ranks = number(names[1])?.unwrap_or(0);
        if rank >= ranks {
            return Err(Error::Invalid(format!(
                "{} is {rank}, but {} is {ranks}",
                names[0], names[1]
            )));
        }
        // Every process of the job must work out the same secret and the same port.
        let job = JOB_NAMES.map(|name| variable(name).unwrap_or_default()).join("\0");
        let secret = blake3::derive_key("ringwright launcher secret", job.as_bytes());
        let [low, high, ..] = blake3::derive_key("ringwright launcher port", job.as_bytes());
        // torchrun's own store has its port.
        let port = match number("MASTER_PORT")? {
            None => FIRST_PORT + u16::from_le_bytes([low, high]) % 10_000,
            Some(port) => u16::try_from(port.saturating_add(1)).map_err(|_| {
                Error::Invalid(format!("MASTER_PORT is {port}, so there is no port after it"))
            })?,
        };
        let local_size = number("OMPI_COMM_WORLD_LOCAL_SIZE")?.or(number("MPI_LOCALNRANKS")?);
        let host = variable("MASTER_ADDR")
            .or(variable("SLURM_STEP_NODELIST").map(|list| first_host(&list)))
            .or((local_size == Some(ranks) || ranks == 1).then(|| "127.0.0.1".into()));
        let bracketed = |host: String| {
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
        };
        let unknown = || {
            Error::Invalid(format!(
                "the launcher does not say where rank 0 is; set {ADDRESS} to its host and a free port"
            ))
        };
        Ok(Some(Self {
            rank,
            ranks,
            local_rank: number(names[2])?.unwrap_or(rank),
            address: variable(ADDRESS).or(host.map(bracketed)).ok_or_else(unknown)?,
            secret,
        }))
    }

    /// An id that all of the job's processes share. Each calls this once; all but rank 0 wait for it.
    pub fn share_id(&self, timeout: Option<Duration>) -> Result<CommunicatorId> {
        if self.rank > 0 {
            return ringwright_net::fetch_id(&self.address, self.secret, timeout)
                .map(CommunicatorId::from_bytes);
        }
        let found =
            self.address.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        let mut own = found.ok_or_else(|| {
            Error::Invalid(format!("{:?} is not a known host and a port", self.address))
        })?;
        // A machine's own name may lead to its loopback address, where others could not reach it.
        if self.address.parse::<SocketAddr>().is_err() && !self.address.starts_with("localhost:") {
            own.set_ip(if own.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            });
        }
        let id = CommunicatorId::new_shared()?;
        ringwright_net::offer_id(own, self.secret, id, self.ranks - 1)?;
        Ok(CommunicatorId::from_bytes(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<(u32, u32, u32, String)>> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        let launcher = Launcher::read(|name| Some(pairs().find(|pair| pair.0 == name)?.1.into()))?;
        Ok(launcher.map(|each| (each.rank, each.ranks, each.local_rank, each.address)))
    }

    #[test]
    fn each_launchers_variables_are_read() {
        let torchrun = "RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=29500 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2";
        assert_eq!(read(torchrun), Ok(Some((9, 16, 1, "head:29501".into()))));
        let srun = read(
            "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[07-08,11],cpu1",
        );
        assert!(matches!(srun, Ok(Some((3, 4, 1, address))) if address.starts_with("gpu07:2")));
        let mpirun = |local: u32| {
            read(&format!(
                "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE={local}"
            ))
        };
        assert!(mpirun(2).unwrap().unwrap().3.starts_with("127.0.0.1:"));
        assert!(mpirun(1).unwrap_err().to_string().contains(ADDRESS));
        assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=8"), Ok(None));
        assert!(read("RANK=2 WORLD_SIZE=2").is_err() && read("RANK=one WORLD_SIZE=2").is_err());
        let last_port = read("RANK=0 WORLD_SIZE=1 MASTER_PORT=65535").unwrap_err();
        assert!(last_port.to_string().contains("no port after it"));
    }
}
