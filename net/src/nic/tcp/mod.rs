//! TCP as a network. Messages take one socket, and bulk data takes several in turn.
//!
//! A caller reaches the process's one listener, shows its secret, and names the connection that
//! the socket belongs to.

mod bulk;
mod messages;

use std::collections::BTreeMap;
use std::io;
use std::io::Write;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use ringwright_engine::topology::NicClass;
use ringwright_os::machine;
use ringwright_os::pci::PciDevice;
use ringwright_types::{Error, Result};

use super::{Connection, Nic, Nics, Opening, Traffic};
use crate::endpoint::Endpoint;
use crate::frame::Frame;
use crate::tx::Socket;
use crate::{handshake, process};

/// One thread cannot copy a fast NIC's traffic, and one flow may not be given all of it.
const BULK_SOCKETS: usize = 4;
/// For an interface that states no speed, such as loopback.
const USUAL_RATE: f64 = 3.125e9;

/// The sockets that have arrived for each connection that this process listens for.
static ARRIVALS: Mutex<BTreeMap<u128, Vec<Socket>>> = Mutex::new(BTreeMap::new());

/// Takes a socket from the listener. A connection's sockets come in order.
pub fn attach(connection: u128, socket: Socket) {
    if let Some(sockets) = ARRIVALS.lock().get_mut(&connection) {
        sockets.push(socket);
    }
}

pub fn open(own: &Endpoint) -> Nics {
    let interface =
        std::path::Path::new("/sys/class/net").join(own.interface().unwrap_or_default());
    let speed = std::fs::read_to_string(interface.join("speed")).unwrap_or_default();
    let megabits = speed.trim().parse::<u32>().ok().filter(|&megabits| megabits > 0);
    Nics {
        nics: vec![Box::new(Tcp(own.clone()))],
        id: 0,
        class: NicClass::Sockets,
        rate: megabits.map_or(USUAL_RATE, |megabits| f64::from(megabits) * 1e6 / 8.0),
        has_gpudirect: false,
        location: PciDevice::at(&interface.join("device")),
    }
}

fn failure(error: io::Error) -> Error {
    match process::shortage(&error) {
        Some(shortage) => Error::Unavailable(format!("TCP: this process {shortage}")),
        None => Error::Unavailable(format!("TCP: {error}")),
    }
}

fn socket_count(traffic: Traffic) -> usize {
    if traffic == Traffic::Bulk { BULK_SOCKETS } else { 1 }
}

fn connection(traffic: Traffic, mut sockets: Vec<Socket>, is_sender: bool) -> Box<dyn Connection> {
    match traffic {
        Traffic::Bulk => Box::new(bulk::Striped::new(sockets, is_sender)),
        Traffic::Messages if is_sender => Box::new(messages::Sender::new(sockets.remove(0))),
        Traffic::Messages => Box::new(messages::Receiver::new(sockets.remove(0))),
    }
}

struct Tcp(Endpoint);

struct Listening {
    id: u128,
    traffic: Traffic,
}

struct Calling {
    sockets: mpsc::Receiver<io::Result<Vec<Socket>>>,
    traffic: Traffic,
}

fn call(listener: &Endpoint, connection: u128) -> io::Result<Socket> {
    let socket = Arc::new(handshake::connect(&listener.addresses, listener.secret)?);
    (&**socket).write_all(&Frame::Attach { connection }.encode())?;
    match Frame::read(&**socket)? {
        Frame::Accept(Ok(())) => Ok(socket),
        Frame::Accept(Err(cause)) => Err(io::Error::other(format!("the peer's process {cause}"))),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

impl Nic for Tcp {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn listen(&mut self, traffic: Traffic, _: &[u8]) -> Result<(Box<dyn Opening>, Vec<u8>)> {
        let id = machine::random()?;
        let handle = [&id[..], &self.0.to_bytes()].concat();
        let id = u128::from_le_bytes(id);
        ARRIVALS.lock().insert(id, Vec::new());
        Ok((Box::new(Listening { id, traffic }), handle))
    }

    fn connect(&mut self, traffic: Traffic, handle: &[u8]) -> Result<Box<dyn Opening>> {
        let (id, listener) =
            handle.split_first_chunk().ok_or_else(|| failure(io::ErrorKind::InvalidData.into()))?;
        let id = u128::from_le_bytes(*id);
        let listener = Endpoint::from_bytes(listener)?;
        let (sender, sockets) = mpsc::channel();
        let call_all = move || {
            let _ = sender.send((0..socket_count(traffic)).map(|_| call(&listener, id)).collect());
        };
        std::thread::Builder::new().spawn(call_all).map_err(failure)?;
        Ok(Box::new(Calling { sockets, traffic }))
    }

    fn progress(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Opening for Listening {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let mut arrivals = ARRIVALS.lock();
        let is_complete = |sockets: &&mut Vec<_>| sockets.len() == socket_count(self.traffic);
        let sockets = arrivals.get_mut(&self.id).filter(is_complete).map(std::mem::take);
        Ok(sockets.map(|sockets| connection(self.traffic, sockets, false)))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        ARRIVALS.lock().remove(&self.id);
    }
}

impl Opening for Calling {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let Ok(sockets) = self.sockets.try_recv() else { return Ok(None) };
        Ok(Some(connection(self.traffic, sockets.map_err(failure)?, true)))
    }
}

/// The count of a send or a receive that must not wait, or 0 if it would have to.
fn without_waiting(result: rustix::io::Result<usize>) -> Result<usize> {
    match result {
        Ok(0) => Err(failure(io::Error::other("the peer has closed the connection"))),
        Ok(count) => Ok(count),
        Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => Ok(0),
        Err(error) => Err(failure(error.into())),
    }
}
