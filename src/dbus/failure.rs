//! The errors that a call can end in.

use governor::Denial;
use zbus::Message;

use super::{BUS, BUSY, NEVER_FITS, TOO_FAST};

#[derive(Debug)]
pub(super) struct Failure {
    name: String,
    message: String,
}

impl Failure {
    pub fn standard(name: &str, message: impl ToString) -> Self {
        Self { name: format!("{BUS}.Error.{name}"), message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::standard("InvalidArgs", message)
    }

    pub fn too_fast() -> Self {
        let message = "this user is calling too fast; pause, and call again";
        Self { name: TOO_FAST.to_owned(), message: message.to_owned() }
    }

    pub fn is_too_fast(&self) -> bool {
        self.name == TOO_FAST
    }

    pub fn reply_to(&self, call: &Message) -> zbus::Result<Message> {
        Message::error(&call.header(), self.name.as_str())?.build(&(&self.message,))
    }
}

impl From<Denial> for Failure {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::Never(_) => Self { name: NEVER_FITS.to_owned(), message: denial.to_string() },
            Denial::Busy(message) => Self { name: BUSY.to_owned(), message },
            Denial::Invalid(_) => Self::invalid(denial),
            Denial::Forbidden(_) => Self::standard("AccessDenied", denial),
            Denial::NoSuchGrant(_) => Self::standard("UnknownObject", denial),
            Denial::Stopping => Self::standard("Disconnected", denial),
            Denial::Failed(_) => Self::standard("Failed", denial),
        }
    }
}

impl From<zbus::Error> for Failure {
    fn from(error: zbus::Error) -> Self {
        Self::standard("Failed", error)
    }
}
