//! One way to talk to both clusters: HTTP/1.0 through `kubectl proxy`.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{Ipv4Addr, TcpStream},
    path::Path,
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use flyball_tests::namespaces::Host;
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(120);

/// The default namespace of the core group.
pub struct Api {
    port: u16,
}

impl Api {
    /// The calling thread must be on `host`'s network.
    pub fn open(host: &Host, kubeconfig: &Path, port: u16) -> Self {
        let mut proxy = Command::new("kubectl");
        proxy.args(["proxy", &format!("--port={port}")]).env("KUBECONFIG", kubeconfig);
        host.spawn(&format!("proxy-{port}"), &proxy).wait_for("Starting to serve");
        Self { port }
    }

    pub fn create(&self, resource: &str, object: &Value) -> Result<()> {
        self.write("POST", resource, object)
    }

    pub fn replace(&self, path: &str, object: &Value) -> Result<()> {
        self.write("PUT", path, object)
    }

    /// Begins with the object as it is, if it exists.
    pub fn watch(&self, resource: &str, name: &str) -> Result<Watch> {
        self.send("GET", &format!("{resource}?watch=1&fieldSelector=metadata.name%3D{name}"), "").map(Watch)
    }

    fn write(&self, method: &str, path: &str, object: &Value) -> Result<()> {
        io::copy(&mut self.send(method, path, &object.to_string())?, &mut io::sink())?;
        Ok(())
    }

    /// Returns the body.
    fn send(&self, method: &str, path: &str, body: &str) -> Result<BufReader<TcpStream>> {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let headers =
            format!("Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
        let request =
            format!("{method} /api/v1/namespaces/default/{path} HTTP/1.0\r\n{headers}\r\n\r\n{body}");
        socket.write_all(request.as_bytes())?;
        let mut reply = BufReader::new(socket);
        let head: Vec<_> =
            (&mut reply).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        if !head.first().is_some_and(|status| status.contains(" 20")) {
            bail!("{method} {path} failed: {}", io::read_to_string(reply)?);
        }
        Ok(reply)
    }
}

pub struct Watch(BufReader<TcpStream>);

impl Watch {
    /// Returns the next state of the object that satisfies `holds`.
    pub fn until(&mut self, what: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        for line in (&mut self.0).lines() {
            let mut event: Value =
                serde_json::from_str(&line.with_context(|| format!("gave up waiting until {what}"))?)?;
            if holds(&event["object"]) {
                return Ok(event["object"].take());
            }
        }
        bail!("the watch ended before {what}")
    }
}
