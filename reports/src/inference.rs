//! What a report says of a model's serving.

use std::fmt;

use ringwright_runner::{RunResult, seconds_without_waiting};
use ringwright_scenarios::{Expectations, Scenario};
use ringwright_types::operation::DataType;
use ringwright_types::units::{Bytes, microseconds};
use ringwright_workloads::CallSite;
use ringwright_workloads::model::inference::{CallTimes, Inference, Load, Pool, Server, Weights};
use serde::Serialize;

use crate::{Failure, Memory};

#[derive(Clone, Debug, Serialize)]
pub struct InferenceFigures {
    #[serde(flatten)]
    pub pool: Pool,
    #[serde(skip_serializing_if = "Option::is_none")]
    prefill: Option<Pool>,
    framework: Server,
    parameters: u64,
    /// On each GPU.
    kv_cache_bytes: u64,
    /// In each replica, or with `attention_dp` on each rank.
    pub kv_cache_tokens: u64,
    /// What recurrent layers keep on each GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    state_bytes: Option<u64>,
    input_len: u64,
    output_len: u64,
    /// `None` if the KV cache has no room for one request.
    #[serde(flatten)]
    pub speeds: Option<Speeds>,
    #[serde(skip)]
    simulated: Box<Simulated>,
}

/// Times are means over the requests. The rest is for the whole cluster.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Speeds {
    pub concurrency: u64,
    /// The requests that can run at once. Any more wait.
    pub max_concurrency: u64,
    /// To a request's first token, and from each of its tokens to the next.
    pub ttft_us: f64,
    pub tpot_us: f64,
    request_latency_us: f64,
    pub output_tokens_per_second: f64,
}

/// What the speeds under any load follow from.
#[derive(Clone, Debug)]
struct Simulated {
    server: Inference,
    /// On each rank.
    cache_bytes: u64,
    times: CallTimes,
}

impl Simulated {
    fn speeds(&self) -> Option<Speeds> {
        let service = self.server.serve(self.cache_bytes, &self.times)?;
        Some(Speeds {
            concurrency: service.concurrency,
            max_concurrency: service.capacity,
            ttft_us: service.first_token * 1e6,
            tpot_us: service.each_token * 1e6,
            request_latency_us: service.request * 1e6,
            output_tokens_per_second: service.output_tokens_per_second,
        })
    }
}

impl InferenceFigures {
    /// `sites` are the server's own.
    pub fn new<'a>(
        scenario: &Scenario,
        server: &Inference,
        sites: impl Iterator<Item = &'a CallSite>,
        run: &RunResult,
    ) -> Self {
        let decoding =
            run.devices.iter().filter(|each| each.ranks.last() >= Some(&server.decode.first_rank));
        let tightest = decoding.min_by_key(|device| device.headroom());
        let room = tightest.map_or(0, |device| {
            let memory = Memory::new(0, device, &run.records);
            ((memory.capacity_bytes as f64 * server.utilisation) as u64)
                .saturating_sub(memory.peak_bytes)
        });
        let ranks = u64::from(scenario.cluster.ranks_per_gpu);
        let state_bytes = server.state_bytes().saturating_mul(ranks);
        let kv_cache_bytes = room.saturating_sub(state_bytes);
        let cache_bytes = kv_cache_bytes / ranks;
        let mut times = CallTimes::default();
        for site in sites {
            times.add(server, site, seconds_without_waiting(site, &run.records));
        }
        let simulated = Box::new(Simulated { server: server.clone(), cache_bytes, times });
        Self {
            pool: server.decode,
            prefill: server.prefill,
            framework: server.server,
            parameters: server.model.parameters(),
            kv_cache_bytes,
            kv_cache_tokens: cache_bytes.checked_div(server.cache_bytes_per_token()).unwrap_or(0),
            state_bytes: Some(state_bytes).filter(|&bytes| bytes > 0),
            input_len: server.load.input_tokens,
            output_len: server.load.output_tokens,
            speeds: simulated.speeds(),
            simulated,
        }
    }

    /// The same server with this many requests under way.
    pub fn with_concurrency(&self, concurrency: u64) -> Self {
        let mut simulated = self.simulated.clone();
        simulated.server.load = Load { concurrency: Some(concurrency), ..simulated.server.load };
        Self { speeds: simulated.speeds(), simulated, ..self.clone() }
    }

    pub(crate) fn warning(&self) -> Option<String> {
        let tokens = self.input_len + self.output_len;
        let text = format!("the KV cache has no room for one request of {tokens} tokens");
        self.speeds.is_none().then_some(text)
    }

    pub fn breaches(&self, expect: &Expectations) -> Vec<String> {
        let limits = [
            ("max_ttft", expect.max_ttft, self.speeds.map(|speeds| speeds.ttft_us)),
            ("max_tpot", expect.max_tpot, self.speeds.map(|speeds| speeds.tpot_us)),
        ];
        let breach = |(key, most, time): (&str, Option<std::time::Duration>, Option<f64>)| {
            let most = most?.as_secs_f64() * 1e6;
            let found = time.map_or("no request is served".into(), |time| {
                format!("a request's mean is {}", microseconds(time))
            });
            time.is_none_or(|time| time > most)
                .then(|| format!("{key} is {}, but {found}", microseconds(most)))
        };
        limits.into_iter().filter_map(breach).collect()
    }

    pub(crate) fn title(&self) -> String {
        let prefill = self.prefill.map_or(String::new(), |pool| {
            format!("; prefills on {} ranks with {pool}", pool.ranks)
        });
        let billions = self.parameters as f64 / 1e9;
        format!(
            "Serving of {billions:.2} billion parameters with {}: {}{prefill}",
            self.framework, self.pool
        )
    }

    /// Labels and values, for a table or a page.
    pub(crate) fn rows(&self) -> Vec<(String, String)> {
        let holder = if self.pool.attention_dp { "on each rank" } else { "in a replica" };
        let cache = format!(
            "{} on each GPU: {} tokens {holder}",
            Bytes(self.kv_cache_bytes),
            self.kv_cache_tokens
        );
        let mut rows = vec![("KV cache", cache)];
        rows.extend(self.state_bytes.map(|bytes| {
            ("recurrent layers", format!("{} on each GPU for the largest batch", Bytes(bytes)))
        }));
        rows.push(("a request", format!("{} tokens in, {} out", self.input_len, self.output_len)));
        if let Some(speeds) = self.speeds {
            let at_once =
                format!("{}, with room for {}", speeds.concurrency, speeds.max_concurrency);
            rows.extend([
                ("requests at once", at_once),
                ("time to the first token", microseconds(speeds.ttft_us).to_string()),
                ("time for each further one", microseconds(speeds.tpot_us).to_string()),
                ("time for a request", microseconds(speeds.request_latency_us).to_string()),
                ("output tokens a second", format!("{:.0}", speeds.output_tokens_per_second)),
            ]);
        }
        rows.into_iter().map(|(label, value)| (label.into(), value)).collect()
    }
}

/// Says what the weights take, and which changes would make room for them.
pub fn explain_out_of_memory(server: &Inference, failure: &mut Failure) {
    let pool = server.decode;
    let bytes = server.weight_bytes(&pool);
    failure.cause += &format!(". The weights take {} on each rank", Bytes(bytes));
    let room = server.gpu.memory as f64 * server.utilisation;
    let changes = [
        (
            "weight_dtype: fp8".into(),
            Inference { weights: Weights::Plain(DataType::F8E4M3), ..server.clone() },
        ),
        (
            format!("tp: {}", 2 * pool.tp),
            Inference { decode: Pool { tp: 2 * pool.tp, ..pool }, ..server.clone() },
        ),
        (
            format!("pp: {}", 2 * pool.pp),
            Inference { decode: Pool { pp: 2 * pool.pp, ..pool }, ..server.clone() },
        ),
    ];
    let cure = |(words, changed): (String, Inference)| {
        changed.check().ok()?;
        let less = changed.weight_bytes(&changed.decode);
        let is_enough = less < bytes && (less as f64) < room;
        is_enough.then(|| format!("With `{words}` the weights take {}.", Bytes(less)))
    };
    failure.remedies.splice(..0, changes.into_iter().filter_map(cure));
    failure.remedies.push("With more GPUs, `ringwright plan` lists the layouts that fit.".into());
}

impl fmt::Display for InferenceFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::text::figures(f, &self.title(), &self.rows())
    }
}
