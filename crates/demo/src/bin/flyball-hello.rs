//! A web server for trying Flyball out. It answers every request on `$POD_IP:$PORT` with one line
//! that says who it is.

use std::{
    env,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process, thread,
    time::Duration,
};

use anyhow::{Context, Result};

const MAX_REQUEST_BYTES: u64 = 16 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> Result<()> {
    let variable = |name: &str| env::var(name).with_context(|| format!("cannot read ${name}"));
    let (ip, port) = (variable("POD_IP")?, variable("PORT")?.parse::<u16>().context("$PORT is not a port")?);
    let page =
        format!("Hello {} from {}, process {}\n", variable("VERSION")?, variable("POD_NAME")?, process::id());
    let listener =
        TcpListener::bind((ip.as_str(), port)).with_context(|| format!("cannot listen on {ip}:{port}"))?;
    println!("listening on {ip}:{port}");
    loop {
        let (connection, page) = (listener.accept()?.0, page.clone());
        thread::spawn(move || answer(&connection, &page));
    }
}

fn answer(mut connection: &TcpStream, page: &str) -> io::Result<()> {
    connection.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    // To close with the request unread would reset the connection.
    for line in BufReader::new(connection.take(MAX_REQUEST_BYTES)).lines() {
        if line?.is_empty() {
            break;
        }
    }
    let head = format!("Content-Type: text/plain\r\nContent-Length: {}\r\nConnection: close", page.len());
    connection.write_all(format!("HTTP/1.1 200 OK\r\n{head}\r\n\r\n{page}").as_bytes())
}
