//! What an agent keeps in its directories, for the next.

mod paths;
mod settings;
mod store;

pub use paths::{Paths, SOCKET_VARIABLE, usual_history};
pub use settings::{ExtraUsers, Mode, PrivateGate, Settings, last_config, remove_lasting_copy};
pub use store::{Fittings, HostRecord, Ids, Store, lack_of_room};
