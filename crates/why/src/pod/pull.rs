//! Why a pull has failed. The runtime's message is all there is to go by.

use crate::Finding;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    Disk,
    Platform,
    RateLimit,
    Dns,
    NotFound,
    Refused,
    Timeout,
    Unreachable,
    NoTls,
    Certificate,
    /// Some registries answer alike for a repository that is private and for one that does not exist.
    PrivateOrAbsent,
    Credentials,
    Registry,
}

/// The first that matches counts, since a message wraps its cause in the steps that led there: a lookup may fail
/// while the runtime tries to authorize. Each phrase has a space, so no image's name can match.
const PHRASES: [(Failure, &[&str]); 13] = [
    (Failure::Disk, &["no space left on device", "disk quota exceeded"]),
    (Failure::Platform, &["no match for platform", "no matching manifest for", "no image found in"]),
    (Failure::RateLimit, &["too many requests", "toomanyrequests: ", "rate limit"]),
    (Failure::Dns, &[": lookup ", "no such host"]),
    (Failure::NotFound, &[": not found", "manifest unknown", "name unknown"]),
    (Failure::Refused, &["connection refused"]),
    (
        Failure::Timeout,
        &[
            "i/o timeout",
            "handshake timeout",
            "timed out",
            "deadline exceeded",
            "timeout exceeded",
            "timeout awaiting",
        ],
    ),
    (
        Failure::Unreachable,
        &["network is unreachable", "no route to host", "connection reset", ": eof", "unexpected eof"],
    ),
    (Failure::NoTls, &["http response to https client", "does not look like a tls handshake"]),
    (Failure::Certificate, &[" x509: ", " tls: "]),
    (Failure::PrivateOrAbsent, &["pull access denied"]),
    (
        Failure::Credentials,
        &[
            "401 unauthorized",
            "403 forbidden",
            " unauthorized: ",
            " denied: ",
            "authorization failed",
            "no basic auth",
        ],
    ),
    (Failure::Registry, &["internal server error", "bad gateway", "service unavailable", "gateway timeout"]),
];

impl Failure {
    pub fn of(message: &str) -> Option<Self> {
        let message = message.to_lowercase();
        let known = PHRASES.iter().find(|(_, phrases)| phrases.iter().any(|phrase| message.contains(phrase)));
        known.map(|(failure, _)| *failure)
    }

    pub fn may_be_for_credentials(self) -> bool {
        matches!(self, Self::NotFound | Self::PrivateOrAbsent | Self::Credentials | Self::RateLimit)
    }

    pub fn finding(self) -> Finding {
        const NETWORK: &str = "check the node's network, firewall and proxy, and that the registry is up";
        let (reason, summary, fix) = match self {
            Self::Disk => {
                ("DiskFull", "the node's disk is full", "free some of the disk that holds the node's images")
            }
            Self::Platform => (
                "WrongPlatform",
                "the image is not built for the node's platform",
                "build it for that architecture, or select another node by kubernetes.io/arch",
            ),
            Self::RateLimit => (
                "RateLimited",
                "the registry's rate limit is reached",
                "wait, pull with an account that may pull more, or use a mirror",
            ),
            Self::Dns => (
                "RegistryUnresolved",
                "the registry's host does not resolve on the node",
                "check the node's DNS and network, and the spelling of the registry's host",
            ),
            Self::NotFound => (
                "ImageNotFound",
                "the registry has no such image",
                "correct the image's name or tag, or push it",
            ),
            Self::Refused => (
                "RegistryUnreachable",
                "the connection to the registry is refused",
                "check that the registry is up at that port, and the node's network and proxy",
            ),
            Self::Timeout => ("RegistryUnreachable", "the connection to the registry times out", NETWORK),
            Self::Unreachable => ("RegistryUnreachable", "the node cannot reach the registry", NETWORK),
            Self::NoTls => (
                "RegistryWithoutTls",
                "the registry speaks plain HTTP, and the node expects TLS",
                "give the registry a certificate, or allow HTTP for it in the runtime's hosts.toml",
            ),
            Self::Certificate => (
                "UntrustedCertificate",
                "the node does not accept the registry's certificate",
                "have the node trust the certificate's authority, or renew the certificate for this host; check the node's clock",
            ),
            Self::PrivateOrAbsent => (
                "PullDenied",
                "the registry denies access: the repository is private, or does not exist",
                "give imagePullSecrets with credentials for it, or correct the repository",
            ),
            Self::Credentials => (
                "PullDenied",
                "the registry wants credentials, or refuses those that it got",
                "give imagePullSecrets with valid credentials for this registry",
            ),
            Self::Registry => {
                ("RegistryError", "the registry reports an error of its own", "wait, or see to the registry")
            }
        };
        Finding::fault(reason, summary).fix(fix)
    }
}
