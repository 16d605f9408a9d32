//! The kinds of value that a setting can have, as users write them.

use std::path::PathBuf;
use std::time::Duration;

use embarcadero_io::IoBackend;
use embarcadero_io::net::HostPort;
use embarcadero_shm::Coherence;

/// The type of a setting.
pub trait SettingType: Sized {
    /// Parses a value as a user writes it. The error describes the values that are accepted.
    fn parse(text: &str) -> Result<Self, String>;
    /// The value in a form that `parse` accepts.
    fn to_toml(&self) -> toml::Value;
}

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug)]
pub struct BoundedCountSetting<const MIN: u32, const MAX: u32>(pub u32);

impl<const MIN: u32, const MAX: u32> SettingType for BoundedCountSetting<MIN, MAX> {
    fn parse(text: &str) -> Result<Self, String> {
        let count = text
            .replace('_', "")
            .parse()
            .ok()
            .filter(|count| (MIN..=MAX).contains(count));
        count
            .map(Self)
            .ok_or_else(|| format!("a whole number from {MIN} to {MAX}"))
    }

    fn to_toml(&self) -> toml::Value {
        self.0.into()
    }
}

/// A number of bytes.
#[derive(Clone, Copy, Debug)]
pub struct SizeInBytes(pub u64);

impl SettingType for SizeInBytes {
    fn parse(text: &str) -> Result<Self, String> {
        // "64M" is 64 MiB to some tools and 64 MB to others, and nobody means bytes by "64".
        let is_unambiguous = |&size: &u64| {
            if text.ends_with(|c: char| c.is_ascii_digit()) {
                size >= 1 << 20
            } else {
                size > 0 && text.ends_with(['b', 'B'])
            }
        };
        let size = text.parse::<bytesize::ByteSize>().ok().map(|size| size.0);
        size.filter(is_unambiguous)
            .map(Self)
            .ok_or_else(|| "a size with its unit, such as \"64MiB\" or \"1GB\"".into())
    }

    fn to_toml(&self) -> toml::Value {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        let whole = units
            .into_iter()
            .find(|&(shift, _)| self.0.trailing_zeros() >= shift);
        let (shift, unit) = whole.unwrap_or((0, "B"));
        format!("{}{unit}", self.0 >> shift).into()
    }
}

impl SettingType for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 86_400);
        // Some people write "M" for minutes, and some for months.
        let is_ambiguous = text
            .split(|c: char| !c.is_alphabetic())
            .any(|unit| unit == "M");
        let time = humantime::parse_duration(&text.to_lowercase())
            .ok()
            .filter(|_| !is_ambiguous);
        const EXPECTED: &str = "a time such as \"1.5ms\", \"5min\", \"7d\" or \"6months\", above \
            zero and up to ten years";
        time.filter(|time| !time.is_zero() && *time <= TEN_YEARS)
            .ok_or_else(|| EXPECTED.into())
    }

    fn to_toml(&self) -> toml::Value {
        match self.as_secs() {
            ..60 => format!("{self:?}").replace('µ', "u").into(),
            _ => humantime::format_duration(*self).to_string().into(),
        }
    }
}

impl SettingType for bool {
    fn parse(text: &str) -> Result<Self, String> {
        text.to_lowercase()
            .parse()
            .map_err(|_| "true or false".into())
    }

    fn to_toml(&self) -> toml::Value {
        (*self).into()
    }
}

impl SettingType for PathBuf {
    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            Err("a path".into())
        } else {
            Ok(text.into())
        }
    }

    fn to_toml(&self) -> toml::Value {
        self.to_string_lossy().as_ref().into()
    }
}

/// A path that means the same to a broker with another working directory.
#[derive(Clone, Debug)]
pub struct AbsolutePath(pub PathBuf);

impl SettingType for AbsolutePath {
    fn parse(text: &str) -> Result<Self, String> {
        std::path::absolute(text)
            .map(Self)
            .map_err(|_| "a path".into())
    }

    fn to_toml(&self) -> toml::Value {
        self.0.to_toml()
    }
}

/// An address that clients can connect to.
impl SettingType for HostPort {
    fn parse(text: &str) -> Result<Self, String> {
        let is_wildcard = |host: &str| {
            host.parse::<std::net::IpAddr>()
                .is_ok_and(|ip| ip.is_unspecified())
        };
        let address = HostPort::parse(text).ok();
        let address = address.filter(|it| it.port != 0 && !is_wildcard(&it.host));
        address.ok_or_else(|| "a HOST:PORT that clients can connect to".into())
    }

    fn to_toml(&self) -> toml::Value {
        self.to_string().into()
    }
}

/// `None` is written "auto".
impl<T: SettingType> SettingType for Option<T> {
    fn parse(text: &str) -> Result<Self, String> {
        match &*text.to_lowercase() {
            "auto" => Ok(None),
            _ => T::parse(text)
                .map(Some)
                .map_err(|expected| expected + ", or \"auto\""),
        }
    }

    fn to_toml(&self) -> toml::Value {
        self.as_ref().map_or_else(|| "auto".into(), T::to_toml)
    }
}

/// A setting that can be turned off. `None` is written "off".
#[derive(Clone, Copy, Debug)]
pub struct OptionalSetting<T>(pub Option<T>);

impl<T: SettingType> SettingType for OptionalSetting<T> {
    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("off") {
            return Ok(Self(None));
        }
        T::parse(text)
            .map(|value| Self(Some(value)))
            .map_err(|expected| expected + ", or \"off\"")
    }

    fn to_toml(&self) -> toml::Value {
        self.0.as_ref().map_or_else(|| "off".into(), T::to_toml)
    }
}

/// File permissions.
#[derive(Clone, Copy, Debug)]
pub struct FilePermissions(pub u32);

impl SettingType for FilePermissions {
    fn parse(text: &str) -> Result<Self, String> {
        // The zero is required, as TOML's 0o660 arrives here as 432.
        let mode = text
            .strip_prefix('0')
            .and_then(|octal| u32::from_str_radix(octal, 8).ok());
        mode.filter(|mode| (0o600..=0o666).contains(mode))
            .map(Self)
            .ok_or_else(|| {
                "octal permissions in quotes and with a leading zero, from \"0600\" to \"0666\""
                    .into()
            })
    }

    fn to_toml(&self) -> toml::Value {
        format!("{:04o}", self.0).into()
    }
}

/// Core numbers, without duplicates.
#[derive(Clone, Debug)]
pub struct CpuCoreList(pub Vec<usize>);

impl SettingType for CpuCoreList {
    fn parse(text: &str) -> Result<Self, String> {
        let cores = embarcadero_io::cores::parse_list(text.trim_matches(['[', ']']));
        cores
            .map(Self)
            .ok_or_else(|| "cores such as [2, 3] or \"2-5,8\"".into())
    }

    fn to_toml(&self) -> toml::Value {
        self.0
            .iter()
            .map(|&core| core as i64)
            .collect::<Vec<_>>()
            .into()
    }
}

/// The `profile` setting: whether the server shares its cores with other programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TuningProfile {
    Shared,
    Dedicated,
}

/// The `sequencer.topology` setting: one fused agent, or separate collectors, shards and writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopologyShape {
    Fused,
    Sharded,
}

/// Implements `SettingType` for an enum of two variants.
macro_rules! one_of {
    ($type:ident: $a:ident = $a_name:literal, $b:ident = $b_name:literal) => {
        impl SettingType for $type {
            fn parse(text: &str) -> Result<Self, String> {
                match &*text.to_lowercase() {
                    $a_name => Ok(Self::$a),
                    $b_name => Ok(Self::$b),
                    _ => Err(format!("{:?} or {:?}", $a_name, $b_name)),
                }
            }

            fn to_toml(&self) -> toml::Value {
                if *self == Self::$a { $a_name } else { $b_name }.into()
            }
        }
    };
}

one_of!(TuningProfile: Shared = "shared", Dedicated = "dedicated");
one_of!(TopologyShape: Fused = "fused", Sharded = "sharded");
one_of!(Coherence: Coherent = "coherent", Flush = "flush");
one_of!(IoBackend: Uring = "uring", Poll = "poll");
