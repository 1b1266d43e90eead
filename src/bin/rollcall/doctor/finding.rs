//! The result of one check.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Jobs start, but something is likely to cost time or to hurt later.
    Warning,
    /// Jobs do not start, or not in the way that the settings ask for.
    Failure,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub subject: String,
    pub text: String,
    pub remedy: Option<String>,
}

impl Level {
    /// A finding of this level.
    pub fn about(self, subject: &str, text: impl Into<String>) -> Finding {
        Finding {
            level: self,
            subject: subject.into(),
            text: text.into(),
            remedy: None,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "WARN",
            Self::Failure => "FAIL",
        }
    }
}

impl Finding {
    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self {
            remedy: Some(remedy.into()),
            ..self
        }
    }
}
