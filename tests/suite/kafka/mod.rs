//! The Kafka listener, against real clients and against requests that the crate `kafka-protocol`
//! encodes.

mod access;
mod clients;
mod limits;
mod records;
mod requests;
mod wire_client;

use wire_client::KafkaClient;

use crate::support::network::private_address;
use crate::support::process::TestServer;

/// A lone server with a Kafka listener.
struct KafkaServer {
    site: TestServer,
    address: String,
    settings: Vec<String>,
}

impl KafkaServer {
    fn start(settings: &[&str]) -> Self {
        Self::start_on(TestServer::new(), private_address(), settings)
    }

    fn start_on(site: TestServer, address: String, settings: &[&str]) -> Self {
        let settings = settings.iter().map(|&it| it.into()).collect();
        let mut server = Self {
            site,
            address,
            settings,
        };
        server.serve();
        server
    }

    fn serve(&mut self) {
        let settings: Vec<_> = self.settings.iter().map(String::as_str).collect();
        self.site.serve_with(
            self.site
                .serve_command(&settings)
                .args(["--kafka", &self.address]),
        );
    }

    fn client(&self) -> KafkaClient {
        KafkaClient::connect(&self.address)
    }

    /// Runs a command, whose arguments have no spaces, and returns its output.
    #[track_caller]
    fn run(&self, line: &str) -> String {
        self.site.run(&Vec::from_iter(line.split(' '))).text()
    }
}
