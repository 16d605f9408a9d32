//! iceoryx2 publish-subscribe, with a publisher that waits for room and so loses nothing.

use anyhow::{Result, ensure};
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::{
    BackpressureStrategy, Config, FileName, LogLevel, NodeBuilder, Path, PortFactory as _,
    SemanticString, SignalHandlingMode, ipc, set_log_level,
};
use iceoryx2::service::port_factory::publish_subscribe::PortFactory;
use tempfile::TempDir;

use crate::ipc::{Channel, Receiver, Sender, Transport, until};
use crate::record::Records;

/// The names and files of this run, which are kept apart from those of other iceoryx2 users.
pub struct Domain {
    config: Config,
    size: usize,
    prefix: String,
    _root: TempDir,
}

impl Domain {
    pub fn create(size: usize) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let root = TempDir::with_prefix_in("embarcadero-peers-", "/dev/shm")?;
        let prefix = format!("{}_", root.path().file_name().unwrap_or_default().display());
        let mut config = Config::default();
        config
            .global
            .set_root_path(&Path::new(root.path().as_os_str().as_encoded_bytes())?);
        config.global.prefix = FileName::new(prefix.as_bytes())?;
        Ok(Self {
            config,
            size,
            prefix,
            _root: root,
        })
    }

    fn service(&self, channel: Channel) -> Result<PortFactory<ipc::Service, [u8], ()>> {
        let node = NodeBuilder::new()
            .config(&self.config)
            .signal_handling_mode(SignalHandlingMode::Disabled)
            .create::<ipc::Service>()?;
        // Every send and receive visits each possible connection, so the service allows only one.
        Ok(node
            .service_builder(&format!("{channel:?}").as_str().try_into()?)
            .publish_subscribe::<[u8]>()
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .enable_safe_overflow(false)
            .subscriber_max_buffer_size(1024)
            .open_or_create()?)
    }
}

impl Drop for Domain {
    /// Removes the domain-wide shared-memory segment that iceoryx2 leaves behind.
    fn drop(&mut self) {
        for entry in std::fs::read_dir("/dev/shm")
            .into_iter()
            .flatten()
            .flatten()
        {
            if entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(self.prefix.as_bytes())
            {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }
}

impl Transport for Domain {
    fn sender(&self, channel: Channel) -> Result<impl Sender> {
        let publisher = self
            .service(channel)?
            .publisher_builder()
            .initial_max_slice_len(self.size)
            .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
            .create()?;
        Ok(Outlet {
            publisher,
            record: vec![0; self.size],
        })
    }

    fn receiver(&self, channel: Channel) -> Result<impl Receiver> {
        let service = self.service(channel)?;
        // A subscriber that is created before the publisher connects only on its first poll. A
        // publisher that had filled the buffer by then would give up.
        until(|| service.dynamic_config().number_of_publishers() == 1)?;
        Ok(service.subscriber_builder().create()?)
    }
}

struct Outlet {
    publisher: Publisher<ipc::Service, [u8], ()>,
    record: Vec<u8>,
}

impl Sender for Outlet {
    #[inline]
    fn send(&mut self, records: &mut Records) -> Result<()> {
        records.write_next(&mut self.record);
        let sample = self.publisher.loan_slice_uninit(self.record.len())?;
        let receivers = sample.write_from_slice(&self.record).send()?;
        ensure!(receivers == 1, "a record reached no subscriber");
        Ok(())
    }
}

impl Receiver for Subscriber<ipc::Service, [u8], ()> {
    #[inline]
    fn poll(&mut self, records: &mut Records) -> Result<bool> {
        let Some(sample) = self.receive()? else {
            return Ok(false);
        };
        records.check_next(sample.payload())?;
        Ok(true)
    }
}
