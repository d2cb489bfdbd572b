//! What is stored or sent, in types of its own. A name here is a part of a format, and a name in a
//! live type is not, so a rename there can change nothing that another version must read.

pub mod beginning;
pub mod history;
pub mod state;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

/// The stored form of `Live`.
pub trait Stores<Live> {
    fn of(live: Live) -> Self;
    fn live(self) -> Live;
}

/// Defines a stored struct, and its conversions. Each field is `name: type`, or else
/// `name = live_name: type`. The live fields after `without` are not stored, and start as defaults.
macro_rules! stored {
    ($(#[$meta:meta])* $name:ident for $live:ident $(without $($dropped:ident),+)? {
        $($(#[$field_meta:meta])* $field:ident $(= $live_field:ident)?: $type:ty),+ $(,)?
    }) => {
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        $(#[$meta])*
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type),+
        }

        impl Stores<live::$live> for $name {
            fn of(live: live::$live) -> Self {
                let live::$live { $($($live_field:)? $field,)+ $($($dropped: _),+)? } = live;
                Self { $($field: Stores::of($field)),+ }
            }

            fn live(self) -> live::$live {
                $(let $field = self.$field.live();)+
                live::$live { $($($live_field:)? $field,)+ $($($dropped: Default::default()),+)? }
            }
        }
    };
}
pub(crate) use stored;

/// For a stored form that is not a struct of ours: the way there, and the way back.
macro_rules! converted {
    ($stored:ty as $live:ty: |$from:ident| $there:expr, |$to:ident| $back:expr) => {
        impl Stores<$live> for $stored {
            fn of($from: $live) -> Self {
                $there
            }

            fn live(self) -> $live {
                let $to = self;
                $back
            }
        }
    };
}
use converted;

macro_rules! stored_as_they_are {
    ($($type:ty),+) => { $(converted! { $type as $type: |it| it, |it| it })+ };
}
stored_as_they_are!(bool, i32, i64, u32, u64, (u32, u32), (u64, u64), (u64, Duration));
stored_as_they_are!(
    Duration,
    PathBuf,
    String,
    BTreeSet<String>,
    BTreeSet<u32>,
    [u64; 2],
    [String; 2]
);

impl<Live, T: Stores<Live>> Stores<Option<Live>> for Option<T> {
    fn of(live: Option<Live>) -> Self {
        live.map(T::of)
    }

    fn live(self) -> Option<Live> {
        self.map(T::live)
    }
}

impl<Live, T: Stores<Live>> Stores<Vec<Live>> for Vec<T> {
    fn of(live: Vec<Live>) -> Self {
        live.into_iter().map(T::of).collect()
    }

    fn live(self) -> Vec<Live> {
        self.into_iter().map(T::live).collect()
    }
}

impl<Live, T: Stores<Live>> Stores<BTreeMap<String, Live>> for BTreeMap<String, T> {
    fn of(live: BTreeMap<String, Live>) -> Self {
        live.into_iter().map(|(key, value)| (key, T::of(value))).collect()
    }

    fn live(self) -> BTreeMap<String, Live> {
        self.into_iter().map(|(key, value)| (key, value.live())).collect()
    }
}
