// The calculator's models: their SIZES, whether the head is tied to the embedding, and how their layers differ from Llama's.

export const SIZES = ["layers", "hidden", "intermediate", "heads", "kvHeads", "headDim", "vocab"];
export const MODELS = {
  "Llama 3 8B": [[32, 4096, 14336, 32, 8, 128, 128256], false, {}],
  "Llama 3 70B": [[80, 8192, 28672, 64, 8, 128, 128256], false, {}],
  "Llama 3.2 1B": [[16, 2048, 8192, 32, 8, 64, 128256], true, {}],
  "Mistral 7B": [[32, 4096, 14336, 32, 8, 128, 32000], false, {}],
  "Qwen2.5 0.5B": [[24, 896, 4864, 14, 2, 64, 151936], true, {}],
  "Qwen3 0.6B": [[28, 1024, 3072, 16, 8, 128, 151936], true, { headNorms: 2 }],
  "Qwen3 30B-A3B": [[48, 2048, 768, 32, 4, 128, 151936], false, { experts: 128, active: 8, headNorms: 2 }],
  "Qwen3.5 4B": [[32, 2560, 9216, 16, 4, 256, 248320], true, { headNorms: 2, outputGate: true, period: 4, delta: [16, 32, 128] }],
  "gpt-oss 20B": [[24, 2880, 2880, 64, 8, 64, 201088], false, { experts: 32, active: 4 }],
  "Gemma 2 2B": [[26, 2304, 9216, 8, 4, 256, 256000], true, { outputNorms: true }],
  "Gemma 4 12B": [[48, 3840, 15360, 16, 8, 256, 262144], true, { headNorms: 3, outputNorms: true, period: 6, wide: [1, 512] }],
};
