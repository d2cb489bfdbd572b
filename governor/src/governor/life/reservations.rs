//! Capacity that is promised to a job on its way.
//!
//! A sandbox can carry no token, since one would change its derivation, so it claims by its name.
//! A reservation is renewed by having a later one claim it, which leaves no moment between the two.

use std::time::Duration;

use crate::feature::is_valid_name;
use crate::scheduler::Ticket;
use crate::{
    Admitted, Caller, Denial, Governor, Id, Issued, Origin, Reply, Request, Source, Stage,
};

const MAX_LIFETIME: Duration = Duration::from_secs(600);

impl Governor {
    /// Returns the token. A reservation never waits, since its job can go to another host.
    pub(crate) fn reserve(
        &mut self,
        by: &Caller,
        id: Id,
        request: &Request,
        secret: &str,
    ) -> Reply {
        self.may_acquire(by)?;
        check_lifetime(request.lifetime)?;
        let name = request.name.clone().or(Some("reservation".to_owned()));
        let origin = self.origin_of(id, &Request { name, ..request.clone() }, by.uid);
        let ticket = self.ticket_for(request, &origin, by.uid, true)?;
        // The key ends the token, and so outlives the agent with it.
        let ending = request.key.as_deref().map(token_ending).transpose()?;
        let has_key = |Origin { uid, token, .. }: &Origin| {
            let own = token.as_ref().and_then(|token| token.get(secret.len()..));
            *uid == by.uid && ending.is_some() && own == ending.as_deref()
        };
        let Some(earlier) = self.reservations().find(|it| has_key(&it.build.origin)) else {
            self.check_room_for_request(by)?;
            self.insist(&ticket, true)?;
            let token = Some(secret.to_owned() + &ending.unwrap_or_default());
            return self.book(Origin { token, ..origin }, ticket, request.lifetime, None);
        };
        if earlier.build.origin.name != origin.name || earlier.run.ticket.needs != ticket.needs {
            let advice = "that key has a reservation with other needs or another name; use a key for each job";
            return Err(Denial::Invalid(advice.to_owned()));
        }
        self.book_again(earlier.id, id, request.lifetime)
    }

    /// Nothing once it has been claimed or has expired.
    pub(crate) fn renew(&mut self, id: Id, token: &str, lifetime: Duration) -> Reply {
        let Some(earlier) = self.reservation_with_token(token) else { return Ok(None) };
        if lifetime.is_zero() {
            self.end(earlier, None);
            return Ok(None);
        }
        check_lifetime(lifetime)?;
        self.book_again(earlier, id, lifetime).or(Ok(None))
    }

    pub(super) fn reservation_with_token(&self, token: &str) -> Option<Id> {
        self.reservations().find(|it| it.build.origin.has_token(token)).map(|it| it.id)
    }

    /// The one that suits `ticket` best. A client, unlike a sandbox, gets only its own user's.
    pub(super) fn reservation_named(
        &self,
        name: &str,
        ticket: &Ticket,
        client: Option<u32>,
    ) -> Option<Id> {
        let differs = |reserved: &Admitted<'_>| reserved.run.ticket.needs != ticket.needs;
        self.reservations()
            .filter(|it| it.build.origin.name == name)
            .filter(|it| client.is_none_or(|uid| uid == it.build.origin.uid))
            .min_by_key(|it| (differs(it), !self.scheduler.covers(it.id, ticket)))
            .map(|it| it.id)
    }

    fn reservations(&self) -> impl Iterator<Item = Admitted<'_>> {
        self.scheduler.reservations().filter_map(|id| self.admitted(id))
    }

    fn book_again(&mut self, earlier: Id, id: Id, lifetime: Duration) -> Reply {
        let Admitted { build, run, .. } = self.admitted(earlier).ok_or(Denial::NoSuchGrant(id))?;
        let origin = Origin { id, arrived: self.now.awake, ..build.origin.clone() };
        self.book(origin, run.ticket.clone(), lifetime, Some(earlier))
    }

    fn book(&mut self, origin: Origin, ticket: Ticket, time: Duration, old: Option<Id>) -> Reply {
        let (id, token) = (origin.id, origin.token.clone().unwrap_or_default());
        let ticket = Ticket { expires: Some(self.now.awake + time), ..ticket };
        let origin = Origin { source: Source::Reservation, package: None, ..origin };
        self.add(origin, Stage::Waiting(ticket));
        self.submit(id, old);
        if self.scheduler.grant(id).is_none() {
            self.end(id, None);
            return Err(Denial::Busy("the capacity has just been taken".to_owned()));
        }
        Ok(Some(Issued::Token(token)))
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
