//! Why a broker is of no use for now, in words for whoever has to put that right.

use std::io::{self, ErrorKind};
use std::time::Duration;

use embarcadero_io::net::NOT_LOOPBACK;
use embarcadero_protocol::{Error, ErrorCode};

pub fn broken(error: &io::Error) -> Error {
    let outage = |why: &str| Error::new(ErrorCode::NoServer, why);
    match error.kind() {
        ErrorKind::UnexpectedEof => outage("it has closed the connection"),
        ErrorKind::ConnectionRefused => outage("nothing listens there")
            .with_help("start a broker with `embarcadero serve --listen`"),
        NOT_LOOPBACK => Error::invalid(format!("not sending the token in clear: {error}"))
            .with_help("turn TLS on with --tls-ca, or on a network that you trust pass --insecure"),
        ErrorKind::InvalidData => outage(&error.to_string())
            .with_help("--tls-ca turns TLS on, and must fit the broker's tls.cert"),
        _ => outage(&error.to_string()),
    }
}

pub fn silent(time: Duration) -> Error {
    Error::new(
        ErrorCode::NoServer,
        format!("it has not answered in {time:?}"),
    )
    .with_help("it may be frozen, or no broker at all")
}

pub fn restarting() -> Error {
    Error::new(ErrorCode::NoServer, "its server is restarting")
}

pub fn behind() -> Error {
    Error::new(ErrorCode::NoServer, "it serves an earlier start of the log than has been seen here")
        .with_help("if that lasts, a copy has been served or repaired: start clients anew, and a follower on an empty directory")
}

pub fn stranger() -> Error {
    Error::new(ErrorCode::NoServer, "it does not answer as a broker would")
}

pub fn wants_tls() -> Error {
    Error::new(ErrorCode::NoServer, "it speaks only TLS")
        .with_help("name the certificates to trust, with --tls-ca")
}
