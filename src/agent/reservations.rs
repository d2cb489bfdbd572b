//! Capacity that is promised to a job on its way.
//!
//! A sandbox can carry no token, since one would change its derivation, so it claims by its name.
//! A reservation is renewed by having a later one claim it, which leaves no moment between the two.

use std::time::Duration;

use governor::feature::{FeatureError, is_valid_name};
use governor::scheduler::{Id, Request};
use governor::text::label;

use super::build::Record;
use super::learning::Petition;
use super::{Agent, Caller, Denial, Source, Verdict};
use crate::history::{Key, package_of};
use crate::host;

const MAX_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default)]
pub struct Booking {
    pub needs: Vec<String>,
    pub lifetime: Duration,
    pub name: Option<String>,
    /// Asking again with the same key renews the reservation, and takes no more.
    pub key: Option<String>,
    /// The needs are a derivation's features, some of which are only its daemon's business.
    pub is_derivation: bool,
}

impl Agent {
    /// A reservation never waits, since its job can go to another host.
    pub fn reserve(&mut self, caller: &Caller, booking: Booking) -> Result<String, Denial> {
        self.may_acquire(caller)?;
        check_lifetime(booking.lifetime)?;
        let name = label(booking.name.as_deref().unwrap_or("reservation"));
        let (petition, needs) = match booking.is_derivation {
            true => self.petition_of_derivation(Source::Nix, &name, &booking.needs, caller.uid)?,
            false => {
                let key = Some(Key::new(Source::Client.name(), caller.uid, &package_of(&name)));
                let declared = self.parse(&booking.needs)?;
                let needs = self.settings.config.apply_rules(&name, &declared);
                let (name, user) = (name.clone(), caller.uid);
                (Petition { name, needs: declared, user, key, only_counts: false }, needs)
            }
        };
        let request = self.request_for(&petition, needs);
        // The key ends the token, and so outlives the agent with it.
        let ending = booking.key.as_deref().map(token_ending).transpose()?;
        let earlier = ending.as_ref().and_then(|ending| {
            self.reservations().find(|record| {
                record.uid == caller.uid
                    && record.token.as_ref().is_some_and(|token| token.get(32..) == Some(ending))
            })
        });
        if let Some(earlier) = earlier.cloned() {
            if earlier.name != name
                || earlier.request.as_ref().is_none_or(|old| old.needs != request.needs)
            {
                return Err(Denial::Invalid(
                    "that key has a reservation with other needs or another name; use a key for each job"
                        .to_owned(),
                ));
            }
            return self.book(earlier.clone(), booking.lifetime, Some(earlier.id));
        }
        self.check_room_for_request(caller)?;
        self.insist(&request, true)?;
        let token = host::random_token()? + &ending.unwrap_or_default();
        let (request, token) = (Some(request), Some(token));
        let terms = Record { name, uid: caller.uid, request, token, ..Record::default() };
        self.book(terms, booking.lifetime, None)
    }

    /// False once it has been claimed or has expired. No lifetime gives it up.
    pub fn renew(&mut self, token: &str, lifetime: Duration) -> Result<bool, Denial> {
        let Some(held) = self.reservations().find(|record| record.has_token(token)).cloned() else {
            return Ok(false);
        };
        if lifetime.is_zero() {
            self.end(held.id);
            return Ok(false);
        }
        check_lifetime(lifetime)?;
        Ok(self.book(held.clone(), lifetime, Some(held.id)).is_ok())
    }

    /// As `fits`, for a derivation.
    pub fn fits_derivation(&mut self, name: &str, features: &[String]) -> Result<Verdict, Denial> {
        let (petition, needs) =
            self.petition_of_derivation(Source::Nix, &label(name), features, 0)?;
        let request = self.request_for(&petition, needs);
        Ok(self.judge(&request))
    }

    pub(super) fn reservation_with_token(&self, token: &str) -> Option<Id> {
        self.reservations().find(|record| record.has_token(token)).map(|record| record.id)
    }

    /// The one that suits `request` best. A client, unlike a sandbox, gets only its own user's.
    pub(super) fn reservation_named(
        &self,
        name: &str,
        request: &Request,
        client: Option<&Caller>,
    ) -> Option<Id> {
        let differs = |record: &Record| {
            record.request.as_ref().is_none_or(|reserved| reserved.needs != request.needs)
        };
        self.reservations()
            .filter(|record| record.name == name)
            .filter(|record| client.is_none_or(|client| client.uid == record.uid))
            .min_by_key(|record| (differs(record), !self.scheduler.covers(record.id, request)))
            .map(|record| record.id)
    }

    /// Puts a sandbox whose record has its request into the line, or into its reservation.
    pub(super) fn submit_sandbox(&mut self, id: Id) {
        let reservation = self.builds.get(&id).and_then(|build| {
            self.reservation_named(&build.record.name, build.record.request.as_ref()?, None)
        });
        self.submit(id, reservation);
        reservation.into_iter().for_each(|claimed| self.end(claimed));
    }

    fn reservations(&self) -> impl Iterator<Item = &Record> {
        self.builds
            .values()
            .map(|build| &build.record)
            .filter(|record| record.source == Source::Reservation)
    }

    /// Takes the name, owner, request and token from `terms`, and returns that token.
    fn book(
        &mut self,
        terms: Record,
        lifetime: Duration,
        replaced: Option<Id>,
    ) -> Result<String, Denial> {
        let expires = Some(host::now() + lifetime);
        let mut record = self.new_record(terms.name, Source::Reservation, terms.uid);
        let id = record.id;
        record.request = terms.request.map(|request| Request { expires, ..request });
        record.token = terms.token.clone();
        self.track(record, None);
        self.submit(id, replaced);
        replaced.into_iter().for_each(|old| self.end(old));
        if self.scheduler.grant(id).is_none() {
            self.end(id);
            return Err(Denial::Busy("the capacity has just been taken".to_owned()));
        }
        Ok(terms.token.unwrap_or_default())
    }
}

impl From<FeatureError> for Denial {
    fn from(error: FeatureError) -> Self {
        Denial::Invalid(error.to_string())
    }
}

fn check_lifetime(lifetime: Duration) -> Result<(), Denial> {
    if lifetime.is_zero() || lifetime > MAX_LIFETIME {
        let most = MAX_LIFETIME.as_millis();
        return Err(Denial::Invalid(format!("a reservation lasts from 1 to {most} ms")));
    }
    Ok(())
}

fn token_ending(key: &str) -> Result<String, Denial> {
    let advice = "a key is up to 64 letters, digits and - _ . +, and starts with a letter or digit";
    is_valid_name(key).then(|| format!("-{key}")).ok_or_else(|| Denial::Invalid(advice.to_owned()))
}
