//! Making a connection on which both ends have shown the listener's secret.

use std::io;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use ringwright_types::{Error, Result};

use crate::endpoint::{ID_BYTES, Secret};
use crate::process::Unforked;

/// For one attempt to connect, and for a caller to show the secret.
pub const IO_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_millis(20);

/// It takes as long wherever the difference is.
pub fn is_same(shown: &[u8; 16], half: &[u8]) -> bool {
    shown.iter().zip(half).fold(0, |difference, (a, b)| difference | (a ^ b)) == 0
}

fn expect(mut stream: &TcpStream, half: &[u8]) -> io::Result<()> {
    let mut shown = [0; size_of::<Secret>() / 2];
    stream.set_read_timeout(Some(IO_TIMEOUT))?;
    stream.read_exact(&mut shown)?;
    if is_same(&shown, half) {
        stream.set_read_timeout(None)
    } else {
        Err(ErrorKind::PermissionDenied.into())
    }
}

/// The listener's side.
pub fn accept(mut stream: &TcpStream, secret: &Secret) -> io::Result<()> {
    expect(stream, &secret[..16]).and_then(|()| stream.write_all(&secret[16..]))
}

fn connect_to(address: SocketAddr, secret: &Secret) -> io::Result<Unforked<TcpStream>> {
    let stream = Unforked::new(TcpStream::connect_timeout(&address, IO_TIMEOUT)?);
    stream.set_nodelay(true)?;
    (&*stream).write_all(&secret[..16])?;
    expect(&stream, &secret[16..])?;
    Ok(stream)
}

/// Whether something listens at the address, but hung up or showed another secret.
pub fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, InvalidData, PermissionDenied, UnexpectedEof};
    let kind = error.kind();
    matches!(kind, UnexpectedEof | PermissionDenied | ConnectionReset | BrokenPipe | InvalidData)
}

/// Takes the first address at which the right process answers. Of several errors, it returns the
/// one that leaves the most hope of that process being alive.
pub fn connect(addresses: &[SocketAddr], secret: Secret) -> io::Result<Unforked<TcpStream>> {
    let (sender, results) = mpsc::channel();
    let mut errors = Vec::new();
    for &address in addresses {
        let sender = sender.clone();
        std::thread::Builder::new().spawn(move || _ = sender.send(connect_to(address, &secret)))?;
        match results.recv_timeout(HEAD_START) {
            Ok(Ok(stream)) => return Ok(stream),
            Ok(Err(error)) => errors.push(error),
            Err(_) => {}
        }
    }
    drop(sender);
    for result in results {
        match result {
            Ok(stream) => return Ok(stream),
            Err(error) => errors.push(error),
        }
    }
    let hope =
        |error: &io::Error| (error.kind() != ErrorKind::ConnectionRefused, !is_hang_up(error));
    Err(errors.into_iter().max_by_key(hope).unwrap_or(ErrorKind::ConnectionRefused.into()))
}

/// Hands `id` to `callers` processes that know the secret, at an address on which they have agreed.
pub fn offer_id(
    address: SocketAddr,
    secret: Secret,
    id: [u8; ID_BYTES],
    callers: u32,
) -> Result<()> {
    let fail =
        |error: io::Error| Error::Unavailable(format!("cannot listen on {address}: {error}"));
    let listener = TcpListener::bind(address).map_err(fail)?;
    let (served, count) = mpsc::channel();
    listener.set_nonblocking(true).map_err(fail)?;
    let serve = move || {
        let mut left = callers as usize;
        while left > 0 {
            if let Ok((mut caller, _)) = listener.accept() {
                let served = served.clone();
                let answer = move || {
                    accept(&caller, &secret)
                        .and_then(|()| caller.write_all(&id))
                        .map(|()| served.send(()))
                };
                let _ = std::thread::Builder::new().spawn(answer);
            } else {
                std::thread::sleep(RETRY / 4);
            }
            left = left.saturating_sub(count.try_iter().count());
        }
    };
    std::thread::Builder::new().spawn(serve).map(drop).map_err(fail)
}

/// Keeps asking at `address`, a host and a port, until the id is on offer.
pub fn fetch_id(
    address: &str,
    secret: Secret,
    timeout: Option<Duration>,
) -> Result<[u8; ID_BYTES]> {
    let start = Instant::now();
    let mut id = [0; ID_BYTES];
    let fail = |error: io::Error| {
        Error::Unavailable(format!("cannot reach rank 0 at {address:?}: {error}"))
    };
    let addresses: Vec<_> = address.to_socket_addrs().map_err(fail)?.collect();
    loop {
        let asked = connect(&addresses, secret).and_then(|stream| {
            stream.set_read_timeout(Some(IO_TIMEOUT))?;
            (&*stream).read_exact(&mut id)
        });
        match asked {
            Ok(()) => return Ok(id),
            Err(error) if timeout.is_some_and(|limit| start.elapsed() >= limit) => {
                return Err(fail(error));
            }
            Err(_) => std::thread::sleep(RETRY),
        }
    }
}
