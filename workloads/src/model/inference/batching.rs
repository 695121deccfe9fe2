//! Continuous batching: each pass decodes a token for every running sequence, and fills what is left
//! of its tokens with the prompts of waiting ones.

use std::collections::VecDeque;

use ringwright_types::operation::Collective;

use super::pass::{Batch, Calls, Link};
use super::{CallTimes, Inference, Pool, Server};

/// Without a number of requests, each client makes this many. Any beyond twice that are like the rest.
const USUAL_ROUNDS: u64 = 8;
/// The default of vLLM's kernel.
const LARGEST_CUSTOM_ALL_REDUCE: u64 = 8 << 20;
/// While no sequence starts or ends, this many passes are taken to be alike.
const MOST_PASSES_AT_ONCE: u64 = 256;

/// Times are means over the requests, in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Service {
    pub first_token: f64,
    pub each_token: f64,
    pub request: f64,
    pub output_tokens_per_second: f64,
    /// The requests that are under way at once, in the whole cluster.
    pub concurrency: u64,
    /// The most that there is room for.
    pub capacity: u64,
}

/// How a pool of its own delivers prompts to one batch.
#[derive(Clone, Copy, Default)]
struct Delivery {
    latency: f64,
    /// The least time from one to the next.
    interval: f64,
}

struct Sequence {
    submitted: f64,
    first_token: f64,
    /// The number of the pass that has ended its prefill.
    first_pass: u64,
}

/// The requests of one batch, from their clients to their end.
#[derive(Default)]
struct Queues {
    /// When each was submitted, and when it can start.
    waiting: VecDeque<(f64, f64)>,
    /// Of the first that waits.
    prefilled_tokens: u64,
    running: VecDeque<Sequence>,
    submitted: u64,
    last_delivery: f64,
    passes: u64,
    sum_of_first_passes: u64,
}

impl Queues {
    fn submit(&mut self, now: f64, delivery: Delivery) {
        let ready = (now + delivery.latency).max(self.last_delivery + delivery.interval);
        self.last_delivery = ready;
        self.waiting.push_back((now, ready));
        self.submitted += 1;
    }

    /// Starts the waiting requests that fit in `budget` tokens, of which each takes `prompt`.
    /// Returns the tokens, and when the requests whose prefill ends were submitted.
    fn start(&mut self, now: f64, room: u64, prompt: u64, budget: u64) -> (u64, Vec<f64>) {
        let mut tokens = 0;
        let mut started = Vec::new();
        while let Some(&(submitted, _)) = self.waiting.front().filter(|request| request.1 <= now) {
            if started.len() as u64 == room {
                break;
            }
            let taken = (prompt - self.prefilled_tokens).min(budget - tokens);
            tokens += taken;
            self.prefilled_tokens += taken;
            if self.prefilled_tokens < prompt {
                break;
            }
            self.prefilled_tokens = 0;
            self.waiting.pop_front();
            started.push(submitted);
        }
        (tokens, started)
    }
}

impl Inference {
    fn call_seconds(&self, pool: &Pool, calls: &Calls, times: &CallTimes) -> f64 {
        let is_own = self.custom_all_reduce
            && calls.collective == Collective::AllReduce
            && calls.bytes <= LARGEST_CUSTOM_ALL_REDUCE;
        let own = self.links.direct_all_reduce(calls.bytes, pool.tp).filter(|_| is_own);
        let own = own.map(|each| (each + self.gpu.kernel_time) * calls.count as f64);
        own.unwrap_or_else(|| times.seconds(pool, calls))
    }

    fn pass_seconds(&self, pool: &Pool, batch: Batch, times: &CallTimes) -> f64 {
        let calls = self.calls(pool, batch);
        let calls: f64 = calls.iter().map(|calls| self.call_seconds(pool, calls, times)).sum();
        let (each_pass, each_sequence) = self.server.host_seconds();
        let host = each_pass + each_sequence * batch.sequences() as f64;
        self.compute_seconds(pool, batch)
            + calls
            + if self.efficiency.is_none() { host } else { 0.0 }
    }

    /// `batches` is the number of batches that the pool feeds.
    fn delivery(&self, pool: &Pool, batches: u64, times: &CallTimes) -> Delivery {
        let prompt = self.load.input_tokens;
        let prefill = |tokens: u64| {
            let tokens = tokens.min(self.max_tokens);
            let seconds = self.pass_seconds(pool, Batch::prefill(tokens, prompt), times);
            seconds * prompt as f64 / tokens as f64
        };
        let bytes = self.transfer_bytes(pool);
        let transfer =
            Calls { link: Link::BetweenPools, collective: Collective::SendRecv, bytes, count: 1 };
        let transfer = times.seconds(pool, &transfer);
        let prefilling = prefill(self.max_tokens) / (pool.caches() * pool.pp) as f64;
        let sending = transfer / pool.caches().min(self.decode.caches()) as f64;
        Delivery {
            latency: prefill(prompt) + transfer,
            interval: prefilling.max(sending) * batches as f64,
        }
    }

    /// How many sequences one KV cache of this size on each rank can run at once.
    fn sequences_in(&self, cache_bytes: u64) -> u64 {
        let load = self.load;
        let fitting = |tokens| cache_bytes.checked_div(self.cache_bytes(&self.decode, tokens));
        let whole = fitting(load.input_tokens + load.output_tokens);
        // TensorRT-LLM sets room aside for a whole answer. The others take it as they need it.
        let fitting = match self.server {
            Server::Trtllm => whole,
            _ if whole == Some(0) => whole,
            _ => fitting(load.input_tokens + load.output_tokens / 2),
        };
        fitting.unwrap_or(u64::MAX).min(self.max_batch.min(self.max_tokens) * self.decode.pp)
    }

    /// `None` if the KV cache, which has `cache_bytes` on each rank, has no room for one request.
    pub fn serve(&self, cache_bytes: u64, times: &CallTimes) -> Option<Service> {
        let pool = &self.decode;
        let load = self.load;
        let sequences = Some(self.sequences_in(cache_bytes)).filter(|&count| count > 0)?;
        let capacity = sequences * pool.caches();
        let concurrency =
            load.concurrency.unwrap_or(capacity).min(load.requests.unwrap_or(u64::MAX));
        // A pipeline has a batch in each of its stages. All batches are alike, so one is followed.
        let batches = (pool.caches() * pool.pp).min(concurrency).min(capacity);
        let clients = concurrency.div_ceil(batches);
        let room = capacity / batches;
        let requests = load.requests.map_or(USUAL_ROUNDS * clients, |all| all.div_ceil(batches));
        let requests = requests.min(2 * USUAL_ROUNDS * clients);
        let delivery = self.prefill.map(|prefill| self.delivery(&prefill, batches, times));
        let prompt = if delivery.is_some() { 0 } else { load.input_tokens };

        let mut queues = Queues::default();
        for _ in 0..clients {
            queues.submit(0.0, delivery.unwrap_or_default());
        }
        let mut now = 0.0;
        let mut to_first_tokens = 0.0;
        let mut after_first_tokens = 0.0;
        while !queues.waiting.is_empty() || !queues.running.is_empty() {
            let decoding = queues.running.len() as u64;
            let next_start =
                queues.waiting.front().map(|request| request.1).filter(|_| decoding < room);
            if decoding == 0 {
                now = next_start.unwrap_or(now).max(now);
            }
            let budget = self.max_tokens.saturating_sub(decoding).max(1);
            let (prefill_tokens, started) = queues.start(now, room - decoding, prompt, budget);
            let age =
                queues.passes as f64 - queues.sum_of_first_passes as f64 / decoding.max(1) as f64;
            let context = load.input_tokens as f64 + age;
            let mut batch = Batch { prefill_tokens, prompt, decoding, context };
            let mut passes = 1;
            if let Some(oldest) = queues.running.front().filter(|_| next_start.is_none()) {
                let left = oldest.first_pass + load.output_tokens - 1 - queues.passes;
                passes = left.clamp(1, MOST_PASSES_AT_ONCE);
                batch.context += passes as f64 / 2.0;
            }
            if batch.sequences() > 0 {
                now += passes as f64 * self.pass_seconds(pool, batch, times);
            }
            queues.passes += passes;
            for submitted in started {
                let first_pass = queues.passes;
                queues.running.push_back(Sequence { submitted, first_token: now, first_pass });
                queues.sum_of_first_passes += first_pass;
            }
            let passes = queues.passes;
            let is_done = |each: &mut Sequence| each.first_pass + load.output_tokens <= passes + 1;
            while let Some(done) = queues.running.pop_front_if(is_done) {
                queues.sum_of_first_passes -= done.first_pass;
                to_first_tokens += done.first_token - done.submitted;
                after_first_tokens += now - done.first_token;
                if queues.submitted < requests {
                    queues.submit(now, delivery.unwrap_or_default());
                }
            }
        }
        let served = queues.submitted as f64;
        // The last batch may have fewer clients than the one that was followed.
        let all_batches = concurrency as f64 / clients as f64;
        Some(Service {
            first_token: to_first_tokens / served,
            each_token: after_first_tokens / served / (load.output_tokens - 1).max(1) as f64,
            request: (to_first_tokens + after_first_tokens) / served,
            output_tokens_per_second: all_batches * served * load.output_tokens as f64 / now,
            concurrency,
            capacity,
        })
    }
}
