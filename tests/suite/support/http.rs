//! Requests to the address of `--metrics`.

use std::io::{Read, Write};
use std::net::TcpStream;

/// Sends any bytes, and returns the whole response.
pub fn exchange(address: &str, request: &[u8]) -> String {
    let mut socket = TcpStream::connect(address).unwrap();
    let mut response = String::new();
    let _ = socket
        .write_all(request)
        .and_then(|()| socket.read_to_string(&mut response));
    response
}

/// Returns the status and the body.
pub fn get(address: &str, path: &str) -> (u16, String) {
    let response = exchange(
        address,
        format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes(),
    );
    (
        response[9..12].parse().unwrap(),
        response.split_once("\r\n\r\n").unwrap().1.into(),
    )
}
