//! A minimal HTTP server for scrapers and probes: one `GET` per connection, with bounds on size,
//! time and concurrency.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_protocol::{Error, Result};
use nix::sys::socket::{Shutdown, shutdown};

use crate::broker::FileDescriptorConsumer;

/// Connections beyond this number are closed at once.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 8 << 10;
/// The time allowed for the whole request, and for each write of the response.
const TIMEOUT: Duration = Duration::from_secs(2);

pub struct HttpResponse {
    pub status: u16,
    pub content_type: &'static str,
    pub body: String,
}

impl HttpResponse {
    pub fn text(status: u16, line: impl std::fmt::Display) -> Self {
        Self {
            status,
            content_type: "text/plain; charset=utf-8",
            body: format!("{line}\n"),
        }
    }
}

/// The listening thread of the metrics endpoint. Dropping this stops the thread.
pub struct HttpServer {
    pub address: SocketAddr,
    listener: Arc<TcpListener>,
}

impl HttpServer {
    /// Serves until dropped. `answer` maps a path to a response, on a new thread per connection.
    pub fn start(
        listener: TcpListener,
        answer: impl Fn(&str) -> HttpResponse + Send + Sync + 'static,
    ) -> Result<Self> {
        let address = listener
            .local_addr()
            .map_err(Error::system("serve metrics"))?;
        let listener = Arc::new(listener);
        let answer = Arc::new(answer);
        let server = Self {
            address,
            listener: listener.clone(),
        };
        embarcadero_io::spawn("emb-metrics", move || {
            for socket in listener.incoming() {
                match socket {
                    // Each open connection holds a clone of `answer`.
                    Ok(socket) if Arc::strong_count(&answer) <= MAX_CONNECTIONS => {
                        let Some(descriptor) =
                            FileDescriptorConsumer::Scrape.budget().try_acquire(1)
                        else {
                            continue;
                        };
                        let answer = answer.clone();
                        let _ = embarcadero_io::spawn("emb-scrape", move || {
                            let _descriptor = descriptor;
                            let _ = serve_request(socket, &*answer);
                        });
                    }
                    Ok(_) => {}
                    // The listener has been shut down.
                    Err(error) if error.kind() == ErrorKind::InvalidInput => return,
                    Err(_) => std::thread::sleep(TIMEOUT / 20),
                }
            }
        })?;
        Ok(server)
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        let _ = shutdown(self.listener.as_raw_fd(), Shutdown::Both);
    }
}

fn serve_request(mut socket: TcpStream, answer: &impl Fn(&str) -> HttpResponse) -> io::Result<()> {
    let mut bytes = [0; MAX_REQUEST_BYTES];
    let mut len = 0;
    let started = Instant::now();
    let HttpResponse {
        status,
        content_type,
        mut body,
    } = loop {
        // A timeout of zero is an error, which ends a request whose time is up.
        socket.set_read_timeout(Some(TIMEOUT.saturating_sub(started.elapsed())))?;
        let read = socket.read(&mut bytes[len..])?;
        len += read;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match (request.parse(&bytes[..len]), request.method, request.path) {
            (Ok(httparse::Status::Partial), ..) if read > 0 => {}
            (Ok(httparse::Status::Complete(_)), Some("GET" | "HEAD"), Some(target)) => {
                break answer(target.split_once('?').map_or(target, |(path, _)| path));
            }
            _ => break HttpResponse::text(400, "the request must be a GET of at most 8 KiB"),
        }
    };
    let head = format!(
        "HTTP/1.1 {status} \r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    if bytes.starts_with(b"HEAD ") {
        body.clear();
    }
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.write_all((head + &body).as_bytes())
}
