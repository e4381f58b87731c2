//! The sd_notify protocol, by which a daemon talks to systemd or to `flyball up`.

use std::{
    env,
    ffi::OsStr,
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
    time::Duration,
};

use tracing::warn;

const PINGS_PER_PERIOD: u32 = 3;

/// Does nothing if nobody listens.
pub fn notify(state: &str) {
    if let Some(socket) = env::var_os("NOTIFY_SOCKET")
        && let Err(error) = send(&socket, state)
    {
        warn!(%error, "cannot report to the supervisor");
    }
}

/// Shows that the runtime still runs its tasks and timers, if systemd has asked for that.
pub async fn ping_watchdog() {
    let period = env::var("WATCHDOG_USEC").ok().and_then(|micros| micros.parse().ok());
    let Some(period) = period.filter(|&micros| micros > 0).map(Duration::from_micros) else { return };
    loop {
        notify("WATCHDOG=1\n");
        tokio::time::sleep(period / PINGS_PER_PERIOD).await;
    }
}

/// A leading `@` names an abstract socket.
fn send(socket: &OsStr, state: &str) -> io::Result<()> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(socket)?,
    };
    UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address).map(drop)
}
