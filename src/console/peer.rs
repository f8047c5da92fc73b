//! Tells whose process is at the other end of a connection to the console's port.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, SocketAddrV4};

use nix::unistd::Uid;

/// A socket that has been closed shows as root's, so only this state counts.
const ESTABLISHED: &str = "01";

/// The users whose browser or SSH tunnel may use the console.
pub struct TrustedUsers(Vec<u32>);

/// Writes an address as the kernel's tables do: each four bytes as a number of the machine's own order.
fn as_in_table(octets: &[u8], port: u16) -> String {
    let words = octets
        .as_chunks()
        .0
        .iter()
        .map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
    format!("{}:{port:04X}", String::from_iter(words))
}

fn owner_in(table: &str, own: String, connected_to: String) -> Option<u32> {
    let table = BufReader::new(File::open(table).ok()?);
    table.lines().map_while(Result::ok).find_map(|line| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        if fields.get(1..4)? != [&own, &connected_to, ESTABLISHED] {
            return None;
        }
        fields.get(7)?.parse().ok()
    })
}

/// A program may reach an IPv4 address from an IPv6 socket.
fn owner_of_socket(own: SocketAddr, connected_to: SocketAddr) -> Option<u32> {
    let (SocketAddr::V4(own), SocketAddr::V4(connected_to)) = (own, connected_to) else {
        return None;
    };
    let plain = |end: SocketAddrV4| as_in_table(&end.ip().octets(), end.port());
    let mapped = |end: SocketAddrV4| as_in_table(&end.ip().to_ipv6_mapped().octets(), end.port());
    owner_in("/proc/net/tcp", plain(own), plain(connected_to))
        .or_else(|| owner_in("/proc/net/tcp6", mapped(own), mapped(connected_to)))
}

impl TrustedUsers {
    /// These are root, the process's own user, and the one who has become that through `sudo` or `su`.
    pub fn of_this_process() -> Self {
        let earlier = [
            std::env::var("SUDO_UID").ok(),
            std::fs::read_to_string("/proc/self/loginuid").ok(),
        ];
        let mut uids = vec![0, Uid::effective().as_raw()];
        uids.extend(
            earlier
                .iter()
                .flatten()
                .filter_map(|text| text.trim().parse::<u32>().ok()),
        );
        Self(uids)
    }

    pub fn include_peer(&self, peer: SocketAddr, console: SocketAddr) -> bool {
        owner_of_socket(peer, console).is_some_and(|uid| self.0.contains(&uid))
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_peer_is_trusted_by_its_user_and_only_while_it_is_connected() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let console = listener.local_addr().unwrap();
        let client = TcpStream::connect(console).unwrap();
        let (_stream, peer) = listener.accept().unwrap();
        assert!(TrustedUsers::of_this_process().include_peer(peer, console));
        assert!(!TrustedUsers(vec![Uid::effective().as_raw() + 1]).include_peer(peer, console));
        client.shutdown(std::net::Shutdown::Both).unwrap();
        assert!(!TrustedUsers::of_this_process().include_peer(peer, console));
    }
}
