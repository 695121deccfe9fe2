//! The exchange that opens a channel, and its retraction after a failure.
//!
//! A greeting carries the operation's signature and the addresses at which the sender may be
//! reached. Nothing but an inbox is touched before its owner has greeted.

use super::{Awaited, Cause, Failure, Lane, Machine, Wait};
use crate::arena::{self, EXPOSED, GREETING_WORDS, RETRACTED, SIGNATURE_MASK, TAG_SHIFT, status};
use crate::plan::Path;
use crate::{Address, Rank};

const PAYLOAD: u64 = (1 << TAG_SHIFT) - 1;

/// A peer of the running channel.
#[derive(Clone, Copy, Debug)]
pub struct Contact {
    pub rank: Rank,
    /// The number of this greeting between the two ranks.
    pub sequence: u64,
    /// The peer's input and output on the direct path; its slab on the staged one.
    pub addresses: [u64; 2],
}

impl Contact {
    fn tagged(&self, payload: u64) -> u64 {
        arena::greeting_tag(self.sequence) | payload
    }

    fn is_current(&self, word: u64) -> bool {
        word & !PAYLOAD == self.tagged(0)
    }

    fn place_in(&self, mailbox: Address) -> Address {
        mailbox + arena::greeting_place(self.sequence)
    }
}

impl Lane {
    pub(super) fn list_contacts(&mut self, machine: &mut impl Machine) {
        let mut contacts = std::mem::take(&mut self.contacts);
        contacts.clear();
        for rank in self.plan().program(self.channel).greeted(self.seat.rank, self.job.partner) {
            let sequence = machine.load(self.own_sequence(rank)) + 1;
            contacts.push(Contact { rank, sequence, addresses: [0; 2] });
        }
        contacts.sort_unstable_by_key(|contact| contact.rank);
        self.contacts = contacts;
    }

    pub(super) fn greet(&self, machine: &mut impl Machine) {
        let [kind, count] = self.job.routine.operation.signature();
        let exposed = if self.job.exposed { EXPOSED } else { 0 };
        for contact in &self.contacts {
            let [input, output] = self.job.buffers_for(contact.rank);
            let words = match self.plan().path {
                Path::Direct => [kind | exposed, count, input, output],
                _ => [kind, count, self.slab_word(), 0],
            };
            let words = words.map(|word| contact.tagged(word));
            machine.send(contact.rank, contact.place_in(self.peer_mailbox(contact.rank)), &words);
        }
    }

    /// Reads a contact's greeting if all of it has arrived.
    fn read_greeting(
        &self,
        machine: &mut impl Machine,
        contact: &Contact,
    ) -> Result<[u64; 4], Wait> {
        let place = contact.place_in(self.own_mailbox(contact.rank));
        let mut words = [0; GREETING_WORDS as usize];
        for (word, address) in words.iter_mut().zip((place..).step_by(8)) {
            let loaded = machine.load(address);
            if !contact.is_current(loaded) || (address == place && loaded & RETRACTED != 0) {
                return Err(Wait { address, peer: contact.rank, awaited: Awaited::Greeting });
            }
            *word = loaded & PAYLOAD;
        }
        Ok(words)
    }

    /// Takes in the greetings from `self.position` on. A mismatch fails the lane.
    pub(super) fn collect_greetings(&mut self, machine: &mut impl Machine) -> Result<(), Wait> {
        let expected = self.job.routine.operation.signature();
        let mut absent = None;
        // Looking past an absent peer finds a mismatch that would keep that peer away for ever.
        for index in self.position..self.contacts.len() {
            let [first, count, input, output] =
                match self.read_greeting(machine, &self.contacts[index]) {
                    Ok(words) => words,
                    Err(wait) if absent.is_some() && !self.scrutinises => {
                        return Err(absent.unwrap_or(wait));
                    }
                    Err(wait) => {
                        absent.get_or_insert(wait);
                        continue;
                    }
                };
            let theirs = [first & SIGNATURE_MASK, count];
            if theirs != expected {
                let culprit = self.contacts[index].rank;
                let failure = Failure { cause: Cause::Mismatch, culprit, reporter: self.seat.rank };
                self.fail(machine, failure, Some([expected, theirs]));
                return Ok(());
            }
            self.all_exposed &= first & EXPOSED != 0;
            self.any_exposed |= first & EXPOSED != 0;
            self.contacts[index].addresses = [input, output];
            self.position += usize::from(absent.is_none());
        }
        absent.map_or(Ok(()), Err)
    }

    /// The failure of a contact whose greeting is missing, which may not be the first that is late.
    pub(super) fn failure_of_absent_contact(&self, machine: &mut impl Machine) -> Option<Failure> {
        self.contacts[self.position..].iter().find_map(|contact| {
            let failure = self.failure_of(machine, contact.rank)?;
            self.read_greeting(machine, contact).is_err().then_some(failure)
        })
    }

    /// Tells the contacts that this rank touches their memory no more.
    pub(super) fn take_leave(&self, machine: &mut impl Machine) {
        for contact in &self.contacts {
            machine.store(self.own_sequence(contact.rank), contact.sequence);
        }
    }

    /// Records the communicator's first failure and passes it to the contacts.
    pub(super) fn publish(
        &self,
        machine: &mut impl Machine,
        failure: Failure,
        signatures: Option<[[u64; 2]; 2]>,
    ) {
        let own = self.seat.own();
        let first = |earlier: u64| if earlier == 0 { failure.word() } else { earlier };
        let earlier = machine.update(own.arena + arena::FAILURE, first);
        if machine.load(own.status + status::FAILURE) == 0 {
            let details = signatures.filter(|_| earlier == 0).into_iter().flatten().flatten();
            for (word, address) in details.zip((own.status + status::SIGNATURES..).step_by(8)) {
                machine.store(address, word);
            }
            machine.store(own.status + status::TAG, self.tag);
            machine.store(own.status + status::FAILURE, first(earlier));
            // Ranks that are no contacts of this call may be waiting for a later one.
            if let Some(network) = &self.seat.network {
                network.announce();
            }
        }
        for contact in &self.contacts {
            let word = self.peer(contact.rank).arena + arena::FAILURE;
            match self.seat.network_to(contact.rank) {
                Some(_) => machine.send(contact.rank, word, &[first(earlier)]),
                None => {
                    _ = machine
                        .update(word, |theirs| if theirs == 0 { first(earlier) } else { theirs })
                }
            }
            let place = contact.place_in(self.peer_mailbox(contact.rank));
            machine.send(contact.rank, place, &[contact.tagged(RETRACTED)]);
        }
    }

    /// Waits for the contacts that may have read this rank's greeting before its retraction.
    /// A contact greets before it reads, so one that has not greeted will see the retraction.
    pub(super) fn outwait_contacts(&mut self, machine: &mut impl Machine) -> Result<(), Wait> {
        self.seat.network.iter().for_each(|network| network.shut_out());
        while let Some(contact) = self.contacts.get(self.position) {
            if self.seat.network_to(contact.rank).is_some() {
                self.position += 1;
                continue;
            }
            let (layout, set) = (&self.seat.layout, self.job.routine.mailboxes.opposite());
            let number = layout.mailbox_number(set, self.channel, self.seat.rank);
            let address = self.peer(contact.rank).arena + layout.sequence(number);
            let greeting = machine.load(contact.place_in(self.own_mailbox(contact.rank)));
            let declared = machine.load(self.peer(contact.rank).status + status::REQUEST);
            let is_dead = Failure::from_word(declared).is_some_and(|f| f.cause == Cause::Died);
            if contact.is_current(greeting) && !is_dead && machine.load(address) < contact.sequence
            {
                return Err(Wait { address, peer: contact.rank, awaited: Awaited::Departure });
            }
            self.position += 1;
        }
        Ok(())
    }
}
