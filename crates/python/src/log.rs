//! The native side of the class `Log`. The package passes each call's options as a dictionary.

use std::path::PathBuf;
use std::time::SystemTime;

use embarcadero_client::{self as client, Ack, Brokers, Level, ReaderBuilder, Visibility};
use embarcadero_io::BlockingPool;
use embarcadero_protocol::group::GroupSettings;
use embarcadero_protocol::{Error, Result, StreamSettings};
use pyo3::prelude::*;

use crate::arguments::{Seconds, StreamArgument, option};
use crate::operation::Operation;
use crate::publisher::Publisher;
use crate::reader::Reader;
use crate::values::{Cursor, Group, Stream};
use crate::worker::Worker;

/// Defines a structure that is read from a dictionary of its fields.
macro_rules! options {
    (struct $name:ident { $($field:ident: $type:ty,)* }) => {
        struct $name {
            $($field: $type,)*
        }

        impl FromPyObject<'_, '_> for $name {
            type Error = PyErr;

            fn extract(options: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
                Ok(Self {
                    $($field: option(&options, stringify!($field))?,)*
                })
            }
        }
    };
}

#[pyclass(frozen, module = "embarcadero._native")]
pub struct Log(client::Log);

options! {
    struct ConnectOptions {
        token: Option<String>,
        tls_ca: Option<PathBuf>,
        insecure: bool,
        timeout: Seconds,
    }
}

options! {
    struct PublisherOptions {
        client: Option<String>,
        stream: Option<StreamArgument>,
        stop_on_refusal: bool,
        wait_for_disk: bool,
        timeout: Seconds,
    }
}

options! {
    struct ReaderOptions {
        stream: Option<StreamArgument>,
        streams: Option<Vec<StreamArgument>>,
        prefix: Option<String>,
        all: bool,
        start: Option<u64>,
        last: Option<u64>,
        since: Option<SystemTime>,
        end: Option<u64>,
        until: Option<SystemTime>,
        reverse: bool,
        cursor: Option<String>,
        follow: bool,
        wait_for_disk: bool,
        reliable: bool,
        timeout: Seconds,
    }
}

impl ReaderOptions {
    async fn into_builder(self, log: &client::Log) -> Result<ReaderBuilder> {
        let mut builder = log.reader().timeout(self.timeout.0);
        if let Some(stream) = self.stream {
            builder = builder.stream(&stream.resolve(log).await?);
        }
        if let Some(arguments) = self.streams {
            let mut streams = Vec::new();
            for stream in arguments {
                streams.push(stream.resolve(log).await?);
            }
            builder = builder.streams(&streams);
        }
        if let Some(prefix) = self.prefix {
            builder = builder.prefix(prefix);
        }
        if self.all {
            builder = builder.all();
        }
        builder = match (self.start, self.last, self.since) {
            (None, None, None) => builder,
            (Some(start), None, None) => builder.from(start),
            (None, Some(last), None) => builder.last(last),
            (None, None, Some(since)) => builder.since(since),
            _ => return Err(Error::invalid("give at most one of start, last and since")),
        };
        builder = match (self.end, self.until) {
            (None, None) => builder,
            (Some(end), None) => builder.to(end),
            (None, Some(until)) => builder.until(until),
            _ => return Err(Error::invalid("give at most one of end and until")),
        };
        if self.reverse {
            builder = builder.reverse();
        }
        if let Some(cursor) = self.cursor {
            builder = builder.cursor(cursor);
        }
        if self.follow {
            builder = builder.follow();
        }
        if !self.wait_for_disk {
            builder = builder.level(Level::Ordered);
        }
        if self.reliable {
            builder = builder.reliable();
        }
        Ok(builder)
    }
}

options! {
    struct StreamOptions {
        retain_age: Option<Seconds>,
        retain_size: Option<u64>,
        compact: bool,
        tombstone_delay: Option<Seconds>,
        key_ttl: Option<Seconds>,
    }
}

impl From<StreamOptions> for StreamSettings {
    fn from(options: StreamOptions) -> Self {
        let mut settings = Self::default();
        settings.retain_age = options.retain_age.map(|it| it.0);
        settings.retain_size = options.retain_size;
        settings.compact = options.compact;
        settings.tombstone_delay = options.tombstone_delay.map(|it| it.0);
        settings.key_ttl = options.key_ttl.map(|it| it.0);
        settings
    }
}

options! {
    struct GroupOptions {
        streams: Vec<String>,
        prefix: Option<String>,
        ack_wait: Seconds,
        max_attempts: u32,
        dead_letter: Option<String>,
        start: Option<u64>,
    }
}

impl From<GroupOptions> for GroupSettings {
    fn from(options: GroupOptions) -> Self {
        let mut settings = Self::of_streams(options.streams)
            .ack_wait(options.ack_wait.0)
            .max_attempts(options.max_attempts);
        settings.prefix = options.prefix;
        settings.dead_letter = options.dead_letter;
        match options.start {
            Some(start) => settings.from(start),
            None => settings,
        }
    }
}

#[pymethods]
impl Log {
    #[staticmethod]
    fn attach(dir: PathBuf) -> Operation {
        Operation::new(BlockingPool::once(|| client::Log::attach(dir).map(Self)))
    }

    #[staticmethod]
    fn connect(brokers: String, options: ConnectOptions) -> Operation {
        let mut brokers = Brokers::new(brokers).timeout(options.timeout.0);
        if let Some(token) = options.token {
            brokers = brokers.token(token);
        }
        if let Some(path) = options.tls_ca {
            brokers = brokers.tls_ca(path);
        }
        if options.insecure {
            brokers = brokers.insecure();
        }
        Operation::new(async { client::Log::connect_async(brokers).await.map(Self) })
    }

    fn publisher(&self, options: PublisherOptions) -> Operation {
        let log = self.0.clone();
        Operation::new(async move {
            let mut builder = log
                .publisher()
                .stop_on_refusal(options.stop_on_refusal)
                .timeout(options.timeout.0);
            if let Some(client) = options.client {
                builder = builder.client(client);
            }
            if let Some(stream) = options.stream {
                builder = builder.stream(&stream.resolve(&log).await?);
            }
            if !options.wait_for_disk {
                builder = builder.ack(Ack::Ordered);
            }
            builder.open_async().await.map(Publisher::new)
        })
    }

    fn reader(&self, options: ReaderOptions) -> Operation {
        let log = self.0.clone();
        Operation::new(async move {
            options
                .into_builder(&log)
                .await?
                .open_async()
                .await
                .map(Reader::new)
        })
    }

    fn worker(&self, group: String) -> Operation {
        let log = self.0.clone();
        Operation::new(async move { log.worker_async(&group).await.map(Worker::new) })
    }

    fn stream(&self, name: String) -> Operation {
        let log = self.0.clone();
        Operation::new(async move { log.stream_async(&name).await.map(Stream) })
    }

    fn streams(&self) -> Operation {
        let log = self.0.clone();
        Operation::new(async move {
            Ok(Vec::from_iter(
                log.streams_async().await?.into_iter().map(Stream),
            ))
        })
    }

    fn create_stream(&self, name: String, private: bool, options: StreamOptions) -> Operation {
        let log = self.0.clone();
        let visibility = if private {
            Visibility::Private
        } else {
            Visibility::Public
        };
        let settings = StreamSettings::from(options);
        Operation::new(async move {
            // Without settings, a stream that exists keeps its own.
            if settings == StreamSettings::default() {
                return log.create_stream_async(&name, visibility).await.map(Stream);
            }
            let mut created = log
                .create_streams_with_async([name], visibility, settings)
                .await?;
            Ok(created
                .pop()
                .map(Stream)
                .expect("one stream has been named"))
        })
    }

    fn configure_stream(&self, name: String, options: StreamOptions) -> Operation {
        let log = self.0.clone();
        Operation::new(async move {
            log.configure_stream_async(&name, options.into())
                .await
                .map(Stream)
        })
    }

    fn delete_stream(&self, name: String) -> Operation {
        let log = self.0.clone();
        Operation::without_result(async move { log.delete_stream_async(&name).await })
    }

    fn trim_stream(&self, name: String, before: u64) -> Operation {
        let log = self.0.clone();
        Operation::without_result(async move { log.trim_stream_async(&name, before).await })
    }

    fn erase_records(&self, stream: String, records: Vec<u64>) -> Operation {
        let log = self.0.clone();
        Operation::without_result(async move { log.erase_records_async(&stream, records).await })
    }

    fn grant(&self, stream: String, actor: String, read_only: bool) -> Operation {
        let log = self.0.clone();
        Operation::without_result(async move {
            if read_only {
                log.grant_read_only_async(&stream, &actor).await
            } else {
                log.grant_async(&stream, &actor).await
            }
        })
    }

    fn revoke(&self, stream: String, actor: String) -> Operation {
        let log = self.0.clone();
        Operation::without_result(async move { log.revoke_async(&stream, &actor).await })
    }

    fn members(&self, stream: String) -> Operation {
        let log = self.0.clone();
        Operation::new(async move { log.members_async(&stream).await })
    }

    fn cursors(&self) -> Operation {
        let log = self.0.clone();
        Operation::new(async move {
            Ok(Vec::from_iter(
                log.cursors_async().await?.into_iter().map(Cursor::from),
            ))
        })
    }

    fn delete_cursor(&self, name: String) -> Operation {
        let log = self.0.clone();
        Operation::without_result(async move { log.delete_cursor_async(&name).await })
    }

    fn create_group(&self, name: String, options: GroupOptions) -> Operation {
        let log = self.0.clone();
        Operation::without_result(
            async move { log.create_group_async(&name, options.into()).await },
        )
    }

    fn group(&self, name: String) -> Operation {
        let log = self.0.clone();
        Operation::new(async move { log.group_async(&name).await.map(Group::from) })
    }

    fn groups(&self) -> Operation {
        let log = self.0.clone();
        Operation::new(async move {
            Ok(Vec::from_iter(
                log.groups_async().await?.into_iter().map(Group::from),
            ))
        })
    }

    fn delete_group(&self, name: String) -> Operation {
        let log = self.0.clone();
        Operation::without_result(async move { log.delete_group_async(&name).await })
    }
}
