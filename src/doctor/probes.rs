//! The things that a doctor really tries, each in a child process.
#![allow(unsafe_code)]

use std::error::Error;
use std::io::Write;
use std::sync::Arc;

use ringwright_backends::host::Host;
use ringwright_engine::hal::{AllocDesc, BenchOp, Device, Sharing};
use ringwright_engine::protocol::MemoryKind;
use ringwright_os::{Backoff, libraries};
use ringwright_runtime::Backend;
use ringwright_types::Address;
use ringwright_types::units::{Bytes, MIB};
use serde::{Deserialize, Serialize};

use super::child;
use super::child::DEADLINE;

const BYTES: u64 = 8 * MIB;
/// Starts the message of a peer copy that finishes but delivers nothing.
pub const WRONG_BYTES: &str = "wrong bytes";
pub const NO_PEER_ACCESS: &str = "no peer access";

type Answer<T = String> = Result<T, Box<dyn Error>>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub memory_bytes: u64,
}

/// Prints the probe's answer, and returns whether it has passed.
pub fn serve(arguments: &[String]) -> bool {
    let answer = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["runtime", name] => runtime(name),
        ["gpus"] => gpus(),
        ["allocation"] => allocation(),
        ["peer-copies"] => peer_copies(),
        ["ipc"] => ipc_export(),
        ["ipc", handle] => ipc_import(handle),
        ["shared-memory"] => shared_memory(),
        ["shared-memory", handle] => map_shared_memory(handle),
        _ => Err("no such probe".into()),
    };
    let passed = answer.is_ok();
    writeln!(std::io::stdout(), "{}", answer.unwrap_or_else(|error| error.to_string())).is_ok()
        && passed
}

fn pattern(salt: usize) -> Vec<u8> {
    (0..BYTES as usize).map(|index| ((index + salt) % 251 + 1) as u8).collect()
}

fn compare(bytes: &[u8], salt: usize) -> Answer {
    if bytes == pattern(salt) {
        Ok(format!("{} checked", Bytes(BYTES)))
    } else {
        Err(WRONG_BYTES.into())
    }
}

fn filled(gpu: &dyn Device, salt: usize) -> Answer<Address> {
    let address = gpu.allocator().allocate(&AllocDesc {
        bytes: BYTES,
        kind: MemoryKind::Device,
        sharing: Sharing::Devices,
    })?;
    // SAFETY: the allocation has the pattern's size.
    unsafe { gpu.allocator().write(address, &pattern(salt)) }?;
    Ok(address)
}

fn check(device: &dyn Device, address: Address, salt: usize) -> Answer {
    let mut bytes = vec![0; BYTES as usize];
    // SAFETY: every address in this module is that of a live allocation of `BYTES`.
    unsafe { device.allocator().read(address, &mut bytes) }?;
    compare(&bytes, salt)
}

/// The chosen backend, or the first that has a GPU; or else why each that is installed has none.
fn backend() -> Answer<Backend> {
    if let Some(chosen) = Backend::from_env()? {
        return Ok(chosen);
    }
    let detected = Backend::detect();
    if detected != Backend::Host {
        return Ok(detected);
    }
    let causes =
        Backend::ALL.iter().filter_map(|backend| Some(backend.device_count().err()?.to_string()));
    Err(causes
        .filter(|cause| !cause.contains("not installed"))
        .collect::<Vec<_>>()
        .join("; ")
        .into())
}

fn open_all() -> Answer<Vec<Arc<dyn Device>>> {
    let backend = backend()?;
    Ok((0..backend.device_count()?).map(|index| backend.open(index)).collect::<Result<_, _>>()?)
}

fn runtime(name: &str) -> Answer {
    let known = libraries::RUNTIMES.iter().find(|runtime| runtime.0 == name);
    Ok(known.and_then(|runtime| libraries::find(runtime.1)).unwrap_or_default().into())
}

fn gpus() -> Answer {
    let describe = |gpu: &Arc<dyn Device>| {
        Ok(Gpu {
            name: gpu.capabilities().name.clone(),
            memory_bytes: gpu.allocator().memory_info()?.total,
        })
    };
    Ok(serde_json::to_string(&open_all()?.iter().map(describe).collect::<Answer<Vec<_>>>()?)?)
}

fn allocation() -> Answer {
    for (number, gpu) in open_all()?.iter().enumerate() {
        let tried = filled(&**gpu, number).and_then(|address| check(&**gpu, address, number));
        tried.map_err(|error| format!("GPU {number}: {error}"))?;
    }
    Ok(format!("{} written and read back on each GPU", Bytes(BYTES)))
}

fn peer_copies() -> Answer {
    let gpus = open_all()?;
    let pairs = (0..gpus.len()).flat_map(|from| (0..gpus.len()).map(move |to| (from, to)));
    for (salt, (from, to)) in pairs.filter(|(from, to)| from != to).enumerate() {
        let sender = &*gpus[from];
        let receiver = &*gpus[to];
        let source = filled(sender, salt)?;
        let target = filled(receiver, salt + 1)?;
        let Ok(imported) = sender.ipc().import(&receiver.ipc().export(target, MemoryKind::Device)?)
        else {
            return Ok(format!("{NO_PEER_ACCESS} from GPU {from} to GPU {to}"));
        };
        let stream = sender.queue().create_stream()?;
        let mut backoff = Backoff::default();
        // SAFETY: both allocations outlive the wait below.
        unsafe {
            sender
                .bench_ops()
                .enqueue(stream, BenchOp::Copy { from: source, to: imported, bytes: BYTES })
        }?;
        while !sender.queue().poll(stream)? {
            backoff.pause();
        }
        check(receiver, target, salt)
            .map_err(|error| format!("{error} from GPU {from} to GPU {to}"))?;
        sender.queue().destroy_stream(stream);
        // SAFETY: the copy has ended, and neither is used again.
        unsafe {
            sender.allocator().free(source);
            receiver.allocator().free(target);
        }
    }
    Ok(format!("{} checked between every pair", Bytes(BYTES)))
}

fn second_process(arguments: &[&str]) -> Answer {
    Ok(child::probe(arguments, DEADLINE / 2)
        .map_err(|error| format!("in a second process: {error}"))?)
}

fn ipc_export() -> Answer {
    let gpu = backend()?.open(0)?;
    let address = gpu.allocator().allocate(&AllocDesc {
        bytes: BYTES,
        kind: MemoryKind::Device,
        sharing: Sharing::Processes,
    })?;
    // SAFETY: the allocation has the pattern's size.
    unsafe { gpu.allocator().write(address, &pattern(0)) }?;
    second_process(&[
        "ipc",
        &serde_json::to_string(&gpu.ipc().export(address, MemoryKind::Device)?)?,
    ])
}

fn ipc_import(handle: &str) -> Answer {
    let gpu = backend()?.open(0)?;
    check(&*gpu, gpu.ipc().import(&serde_json::from_str(handle)?)?, 0)
}

fn shared_memory() -> Answer {
    let host = Host::default();
    let address = host.allocator().allocate(&AllocDesc {
        bytes: BYTES,
        kind: MemoryKind::Host,
        sharing: Sharing::Processes,
    })?;
    // SAFETY: the allocation has the pattern's size.
    unsafe { host.allocator().write(address, &pattern(0)) }?;
    second_process(&[
        "shared-memory",
        &serde_json::to_string(&host.ipc().export(address, MemoryKind::Host)?)?,
    ])
}

fn map_shared_memory(handle: &str) -> Answer {
    let host = Host::default();
    check(&host, host.ipc().import(&serde_json::from_str(handle)?)?, 0)
}
