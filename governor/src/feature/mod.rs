//! The words in which hosts offer and builds ask: `kvm`, `mem:4`, `test.gpu:1`.

mod amount;
mod needs;
mod offer;
mod word;

pub use amount::{
    Amounts, GIB, MIB, counts_bytes, is_disk, is_mount_point, parse_amount, spell_amount,
    spell_rounded,
};
pub use needs::{Demand, Needs};
pub use offer::{Misfit, Offer};
pub use word::{Feature, FeatureError, is_valid_name, split_list};

pub const CPU: &str = "cpu";
pub const MEM: &str = "mem";
pub const DISK: &str = "disk";
pub const KVM: &str = "kvm";

/// The most words in one request.
pub const MAX_WORDS: usize = 256;
