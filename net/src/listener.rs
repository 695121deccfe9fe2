//! Accepting connections, and turning callers away with a reason when that is impossible.

use std::fs::File;
use std::io;
use std::io::Write;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use crate::connections::ConnectionManager;
use crate::frame::Frame;
use crate::nic::tcp;
use crate::process::Unforked;
use crate::tx::Socket;
use crate::{handshake, process};

const RETRY: Duration = Duration::from_millis(20);

/// Starts a thread that accepts connections for as long as the process lives.
pub fn start(listener: TcpListener, manager: &'static ConnectionManager) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = Unforked::new(listener);
    let spare = spare_descriptor();
    let thread = std::thread::Builder::new().name("ringwright-listen".into());
    thread.spawn(move || accept_all(&listener, spare, manager)).map(drop)
}

/// Closing it makes room to accept one caller, and to tell it that there is no more.
fn spare_descriptor() -> Option<File> {
    File::open("/dev/null").ok()
}

fn accept_all(
    listener: &TcpListener,
    mut spare: Option<File>,
    manager: &'static ConnectionManager,
) {
    let accept = || listener.accept().map(|(stream, _)| Arc::new(Unforked::new(stream)));
    loop {
        // A blocking `accept` would hold a descriptor, and fail even if nobody calls.
        let _ = poll(&mut [PollFd::new(listener, PollFlags::IN)], None);
        let error = match accept() {
            Ok(socket) => {
                let own = socket.clone();
                let thread = std::thread::Builder::new().name("ringwright-receive".into());
                if thread.spawn(move || serve(own, manager)).is_err() {
                    let _ = reject(&socket, "cannot start another thread", manager);
                }
                continue;
            }
            Err(error) => error,
        };
        if let Some(shortage) = process::shortage(&error) {
            drop(spare.take());
            let _ = accept().and_then(|socket| reject(&socket, &shortage, manager));
            spare = spare_descriptor();
        }
        if error.kind() != io::ErrorKind::WouldBlock {
            std::thread::sleep(RETRY);
        }
    }
}

fn read_first_frame(socket: &Socket, manager: &ConnectionManager) -> io::Result<Frame> {
    socket.set_nodelay(true)?;
    handshake::accept(socket, &manager.endpoint.secret)?;
    socket.set_read_timeout(Some(handshake::IO_TIMEOUT))?;
    Frame::read(&***socket)
}

fn serve(socket: Socket, manager: &ConnectionManager) {
    match read_first_frame(&socket, manager) {
        Ok(Frame::Hello { endpoint, .. }) => manager.serve(socket, endpoint),
        Ok(Frame::Attach { connection }) => {
            // The caller makes its next socket after the answer, which keeps them in order.
            tcp::attach(connection, socket.clone());
            let _ = (&**socket).write_all(&Frame::Accept(Ok(())).encode());
        }
        _ => {}
    }
}

fn reject(socket: &Socket, cause: &str, manager: &ConnectionManager) -> io::Result<()> {
    let first_frame = read_first_frame(socket, manager)?;
    let written = (&***socket).write_all(&Frame::Accept(Err(cause.into())).encode());
    if let Frame::Hello { rounds, .. } = first_frame {
        manager.events().on_rejected(&rounds, cause);
    }
    written
}
