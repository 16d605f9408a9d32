//! The result of one of `doctor`'s checks.

use crate::Error;

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DoctorFindingSeverity {
    Ok,
    /// The finding costs speed.
    Note,
    /// The finding may cost data or service.
    Warn,
    /// The server cannot work, and `doctor` exits with 1.
    Fail,
}

pub struct DoctorFinding {
    pub severity: DoctorFindingSeverity,
    pub text: String,
    /// What the operator can do. `None` if the check has passed.
    pub fix: Option<String>,
}

impl DoctorFindingSeverity {
    pub fn found(self, text: impl Into<String>, fix: impl Into<String>) -> DoctorFinding {
        DoctorFinding {
            severity: self,
            text: text.into(),
            fix: Some(fix.into()),
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Warn => "warn",
            Self::Fail => "FAIL",
        }
    }
}

pub fn ok(text: impl Into<String>) -> DoctorFinding {
    DoctorFinding {
        severity: DoctorFindingSeverity::Ok,
        text: text.into(),
        fix: None,
    }
}

impl From<Error> for DoctorFinding {
    fn from(error: Error) -> Self {
        let fix = error
            .help()
            .unwrap_or("remove the cause of this error, or change the setting that leads to it");
        DoctorFindingSeverity::Fail.found(error.message(), fix)
    }
}
