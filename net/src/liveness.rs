//! Noticing that the machine at the other end of a connection is gone, though it has closed nothing.
//!
//! A stopped process is not taken for dead, since its kernel still acknowledges. `TCP_USER_TIMEOUT`
//! would end its connections once their buffers are full.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::net::sockopt;

const SILENCE: Duration = Duration::from_secs(60);
pub const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Has the kernel end the connection if it is idle and the other machine falls silent.
pub fn keep_alive(socket: &TcpStream) -> io::Result<()> {
    sockopt::set_tcp_keepidle(socket, SILENCE / 2)?;
    sockopt::set_tcp_keepintvl(socket, CHECK_INTERVAL)?;
    sockopt::set_tcp_keepcnt(socket, (SILENCE / 2).div_duration_f32(CHECK_INTERVAL) as u32)?;
    Ok(sockopt::set_socket_keepalive(socket, true)?)
}

/// Whether the other machine has long left data unanswered. TCP itself would try for 15 minutes.
pub fn is_unanswered(socket: &TcpStream) -> bool {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: zeros are a valid value, and the kernel writes at most `length` bytes, or none.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let place = (&raw mut info).cast();
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            place,
            &raw mut length,
        );
        info
    };
    let has_retried = info.tcpi_retransmits > 2 || info.tcpi_probes > 2;
    has_retried && u128::from(info.tcpi_last_ack_recv) >= SILENCE.as_millis()
}
