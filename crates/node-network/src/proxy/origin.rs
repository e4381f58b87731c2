//! Finds the pod that a connection on loopback comes from, for `internalTrafficPolicy: Local`.
//!
//! Unless a client binds its pod's address, its source is 127.0.0.1, whichever node it is on. The kernel still
//! knows which process holds the client's socket, and that process has `POD_IP` in its environment.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
};

use flyball_api::kinds::Protocol;
use flyball_files as files;

/// `None` if no pod's process holds the socket any longer. It blocks, and reads the environment of each process.
pub fn pod_address(protocol: Protocol, client: SocketAddr, frontend: SocketAddr) -> Option<IpAddr> {
    let socket = format!("socket:[{}]", socket_inode(protocol, client, frontend)?);
    let is_socket = |descriptor: &Path| fs::read_link(descriptor).is_ok_and(|it| it == Path::new(&socket));
    files::entries(Path::new("/proc")).ok()?.iter().find_map(|process| {
        let environment = fs::read(process.join("environ")).ok()?;
        let address = environment.split(|&byte| byte == 0).find_map(|it| it.strip_prefix(b"POD_IP="))?;
        files::entries(&process.join("fd")).ok()?.iter().find(|descriptor| is_socket(descriptor))?;
        str::from_utf8(address).ok()?.parse().ok()
    })
}

/// An IPv6 socket that reaches an IPv4 address is listed in the tables for IPv6.
fn socket_inode(protocol: Protocol, client: SocketAddr, frontend: SocketAddr) -> Option<String> {
    let tables = if protocol == Protocol::Udp { ["udp", "udp6"] } else { ["tcp", "tcp6"] };
    // A UDP socket need not be bound to an address, nor connected.
    let matches = |listed: SocketAddr, wanted: SocketAddr| {
        listed == wanted
            || protocol == Protocol::Udp
                && listed.ip().is_unspecified()
                && [0, wanted.port()].contains(&listed.port())
    };
    tables.into_iter().find_map(|table| {
        fs::read_to_string(format!("/proc/net/{table}")).ok()?.lines().find_map(|line| {
            let fields: Vec<_> = line.split_ascii_whitespace().collect();
            let [_, local, remote, _, _, _, _, _, _, inode, ..] = fields[..] else { return None };
            let (local, remote) = (parse_address(local)?, parse_address(remote)?);
            let is_client =
                local.port() == client.port() && matches(local, client) && matches(remote, frontend);
            (is_client && inode != "0").then(|| inode.to_owned())
        })
    })
}

/// The kernel prints an address as 32-bit words in the machine's byte order. The last word holds an IPv4 address.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let last_word = u32::from_str_radix(address.get(address.len().checked_sub(8)?..)?, 16).ok()?;
    Some(SocketAddr::from((last_word.to_ne_bytes(), u16::from_str_radix(port, 16).ok()?)))
}

#[cfg(test)]
mod tests {
    use std::{
        io::Read,
        net::{TcpListener, TcpStream, UdpSocket},
        os::fd::OwnedFd,
        process::{Command, Stdio},
    };

    use super::*;

    #[test]
    fn a_socket_is_traced_to_the_pod_whose_process_holds_it() {
        let listener = TcpListener::bind("127.0.0.2:0").unwrap();
        let frontend = listener.local_addr().unwrap();
        let (tcp, udp) = (TcpStream::connect(frontend).unwrap(), UdpSocket::bind("0.0.0.0:0").unwrap());
        for (protocol, port, socket) in [
            (Protocol::Tcp, tcp.local_addr().unwrap().port(), OwnedFd::from(tcp)),
            (Protocol::Udp, udp.local_addr().unwrap().port(), OwnedFd::from(udp)),
        ] {
            let client = SocketAddr::from(([127, 0, 0, 1], port));
            assert_eq!(pod_address(protocol, client, frontend), None);

            let mut command = Command::new("sh");
            command.args(["-c", "echo; read line"]).env("POD_IP", "127.7.0.9").stderr(socket);
            let mut pod = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            pod.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
            let found = pod_address(protocol, client, frontend);
            pod.kill().and_then(|()| pod.wait()).unwrap();
            assert_eq!(found, Some([127, 7, 0, 9].into()), "{protocol:?}");
        }
    }
}
