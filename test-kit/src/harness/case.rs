//! A named function to run in a guest, and the macro that lists a file's cases.

use std::time::Duration;

use super::Guest;

pub struct Case {
    pub name: String,
    pub guests: Vec<Guest>,
    pub is_ignored: bool,
    pub timeout: Duration,
    pub body: fn(),
}

impl Case {
    /// `path` is the function's; the case is named by what follows the crate and `cases`.
    pub fn new(path: &str, body: fn()) -> Case {
        let parts: Vec<_> = path.split("::").skip(1).collect();
        let parts = parts.strip_prefix(&["cases"]).unwrap_or(&parts);
        Case {
            name: parts.join("::").to_lowercase(),
            guests: vec![Guest::Current],
            is_ignored: false,
            timeout: Duration::from_secs(180),
            body,
        }
    }

    pub fn also(mut self, guest: Guest) -> Case {
        self.guests.push(guest);
        self
    }

    /// It runs only with `--ignored`.
    pub fn ignored(mut self) -> Case {
        self.is_ignored = true;
        self
    }

    pub fn only(mut self, guest: Guest) -> Case {
        self.guests = vec![guest];
        self
    }

    pub fn timeout_secs(mut self, seconds: u64) -> Case {
        self.timeout = Duration::from_secs(seconds);
        self
    }
}

/// Defines `pub fn cases()` from a list of the file's functions.
///
/// `plain` runs in the current guest, and `plain.also(Old)` in both. `shared(Nix, Run)` makes a
/// case for each argument: `shared::nix` and `shared::run`.
#[macro_export]
macro_rules! cases {
    (@variants $function:ident) => {
        [$crate::Case::new(
            concat!(module_path!(), "::", stringify!($function)),
            $function,
        )]
    };
    (@variants $function:ident $($argument:ident)+) => {
        [$($crate::Case::new(
            concat!(module_path!(), "::", stringify!($function), "::", stringify!($argument)),
            || $function($argument),
        )),+]
    };
    ($($function:ident $(($($argument:ident),+))? $(.$option:ident($($value:expr)?))*),+ $(,)?) => {
        pub fn cases() -> Vec<$crate::Case> {
            let mut all = Vec::new();
            $(for case in $crate::cases!(@variants $function $($($argument)+)?) {
                all.push(case$(.$option($($value)?))*);
            })+
            all
        }
    };
}
