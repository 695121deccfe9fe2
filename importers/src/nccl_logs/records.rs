//! The messages of `NCCL_DEBUG=INFO`, which start anywhere in a line and may be cut by the next.

use std::collections::HashMap;
use std::path::PathBuf;

use ringwright_telemetry::trace::Called;
use ringwright_text::{BadInput, lines, pattern};
use ringwright_types::operation::{Collective, NCCL_OPS, NCCL_TYPES, Operation, ReduceOp};
use ringwright_types::units::MAX_BYTES;

const MAX_LOGGED_RANKS: usize = 1 << 20;

/// One GPU of one process.
pub struct LoggedRank {
    pub host: String,
    pub process: u32,
    pub device: u32,
}

#[derive(Default)]
pub struct LoggedRanks {
    pub all: Vec<LoggedRank>,
    by_number: HashMap<(u32, u32), Vec<usize>>,
    /// By the address of a communicator, the ranks that have made one there.
    owners: HashMap<String, Vec<usize>>,
    /// By host, process and thread, the rank of its last call.
    callers: HashMap<(String, u32, u32), usize>,
    /// Whether some thread has made calls for several GPUs.
    pub has_shared_thread: bool,
}

pub struct Message<'a> {
    /// `None` for what the program has printed.
    pub logger: Option<usize>,
    pub text: &'a str,
    /// Whether another message starts before its line ends.
    pub is_cut: bool,
}

pub struct LoggedCall<'a> {
    pub called: Called,
    /// Its address, which means something only within the process.
    pub communicator: &'a str,
    pub ranks: Option<u32>,
    pub stream: Option<&'a str>,
}

impl LoggedRanks {
    /// A host's name may have the end of another's text stuck to its start.
    fn find(&mut self, host: &str, process: u32, device: u32) -> Result<usize, String> {
        let known = self.by_number.entry((process, device)).or_default();
        let is_it =
            |&&at: &&usize| host.ends_with(&self.all[at].host) || self.all[at].host.ends_with(host);
        if let Some(&at) = known.iter().find(is_it) {
            if host.len() < self.all[at].host.len() {
                self.all[at].host = host.into();
            }
            return Ok(at);
        }
        known.push(self.all.len());
        self.all.push(LoggedRank { host: host.into(), process, device });
        match self.all.len() {
            ..=MAX_LOGGED_RANKS => Ok(self.all.len() - 1),
            _ => Err(format!("the logs have more than the limit of {MAX_LOGGED_RANKS} ranks")),
        }
    }

    /// The rank that a message is about. Its header has the thread's current GPU, which may be
    /// another if the thread drives several.
    fn subject(&mut self, logger: usize, thread: u32, text: &str) -> Result<usize, String> {
        let LoggedRank { host, process, .. } = &self.all[logger];
        let host = host.clone();
        let process = *process;
        if text.contains(": opcount ") {
            let address = text.split(" comm ").nth(1).and_then(|rest| rest.split(' ').next());
            let owners = address.and_then(|address| self.owners.get(address)).into_iter().flatten();
            let is_here =
                |&&at: &&usize| self.all[at].process == process && self.all[at].host == host;
            let Some(&owner) = owners.rev().find(is_here) else { return Ok(logger) };
            let last = self.callers.insert((host, process, thread), owner);
            self.has_shared_thread |= last.is_some_and(|last| last != owner);
            return Ok(owner);
        }
        let start = pattern!(r"comm (0x[0-9a-f]+) rank [0-9]+ nranks [0-9]+ cudadev ([0-9]{1,4}) ");
        let Some((_, [address, device])) = start.captures(text).map(|found| found.extract()) else {
            return Ok(logger);
        };
        let owner = self.find(&host, process, device.parse().unwrap_or(0))?;
        let owners = self.owners.entry(address.into()).or_default();
        owners.retain(|&known| known != owner);
        owners.push(owner);
        Ok(owner)
    }

    pub fn read(
        &mut self,
        files: &[PathBuf],
        mut each: impl FnMut(Message) -> Result<(), String>,
    ) -> Result<(), BadInput> {
        let header = pattern!(
            r"([a-z0-9._-]{1,255}):([0-9]{1,9}):([0-9]+) +(?:\[([0-9]{1,4})\] +)?[nr]ccl +(?:info|call|warn) "
        );
        let mut line = |line: &str| {
            let mut headers = header.captures_iter(line).peekable();
            let mut current: Option<regex::Captures> = None;
            loop {
                let start = current.as_ref().map_or(0, |found| found.get_match().end());
                let next = headers.peek().map(|found| found.get_match().start());
                let text = &line[start..next.unwrap_or(line.len())];
                let mut logger = None;
                if let Some(found) = &current {
                    let number = |at| found.get(at).and_then(|text| text.as_str().parse().ok());
                    if let Some((process, device)) = number(2).zip(number(4)) {
                        let in_header = self.find(&found[1], process, device)?;
                        logger = Some(self.subject(in_header, number(3).unwrap_or(0), text)?);
                    }
                }
                each(Message { logger, text, is_cut: next.is_some() })?;
                current = headers.next();
                if current.is_none() {
                    return Ok(());
                }
            }
        };
        for path in files.iter() {
            lines::read(path, &mut line)?;
        }
        Ok(())
    }
}

impl<'a> Message<'a> {
    pub fn is_call(&self) -> bool {
        self.text.contains(": opcount ")
    }

    /// `None` also if the message is torn.
    pub fn call(&self) -> Option<LoggedCall<'a>> {
        if !self.is_call() {
            return None;
        }
        let found = pattern!(
            r"^([a-z]+): opcount [0-9a-f]+ +sendbuff \S+ +recvbuff \S+ +(?:acc \S+ +)?count ([0-9]+) +datatype ([0-9]+) +op ([0-9]+) +root ([0-9]+) +comm (\S+) +(?:\[nranks=([0-9]+)\]|stream)(?: *(?:stream +)?(\S+))?"
        )
        .captures(self.text)?;
        let text = |at| found.get(at).map(|text| text.as_str());
        let number = |at: usize| found[at].parse::<u32>().ok();
        let data_type = *NCCL_TYPES.get(number(3)? as usize)?;
        let op = NCCL_OPS.get(number(4)? as usize).copied().unwrap_or(ReduceOp::PreMulSum);
        let root = number(5)?;
        let (collective, transfer) = match &found[1] {
            name @ ("send" | "recv") => (Collective::SendRecv, Some((name == "send", root))),
            name => (name.parse().ok()?, None),
        };
        let count = found[2].parse().ok().filter(|&count| count < MAX_BYTES >> 10)?;
        Some(LoggedCall {
            called: Called {
                operation: Operation::new(collective, count, data_type).with_op(op).with_root(root),
                transfer,
            },
            communicator: text(6)?,
            ranks: text(7).and_then(|ranks| ranks.parse().ok()),
            stream: if self.is_cut { None } else { text(8) },
        })
    }
}
