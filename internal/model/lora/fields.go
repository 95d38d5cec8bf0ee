package lora

// This file sorts the fields of LoraConfig, as of PEFT 0.22.

// variants turn on something that a graph of plain LoRA does not compute.
var variants = []struct{ field, name string }{
	{"use_dora", "DoRA"},
	{"use_qalora", "QALoRA"},
	{"use_bdlora", "BD-LoRA"},
	{"alora_invocation_tokens", "aLoRA"},
	{"arrow_config", "Arrow"},
	{"kasa_config", "KaSA"},
	{"monteclora_config", "MonteCLoRA"},
	{"megatron_config", "Megatron's parallel layers"},
	{"layer_replication", "replicated layers"},
	{"trainable_token_indices", "trainable tokens"},
}

// understood fields are read by Config.
var understood = []string{
	"peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights",
	"bias", "lora_bias", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
	"target_parameters", "modules_to_save", "ensure_weight_tying",
}

// harmless fields only keep records, steer training, or act through another field.
var harmless = []string{
	"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "runtime_config",
	"fan_in_fan_out", "lora_dropout", "velora_config", "megatron_core", "qalora_group_size",
	"astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config",
}

// startsThatKeepTheBase are values of init_lora_weights. Others, such as PiSSA, OLoRA, CorDA, Astra, LoftQ and LoRA-GA,
// also change the base weights.
var startsThatKeepTheBase = []string{"gaussian", "eva", "orthogonal", "mica", "nora"}

var classifiers = []string{"classifier", "score", "pre_classifier"}

// taskHeads are what PEFT adds to modules_to_save for a task_type.
var taskHeads = map[string][]string{"SEQ_CLS": classifiers, "TOKEN_CLS": classifiers, "QUESTION_ANS": {"qa_outputs"}}

const defaultRank, defaultAlpha = 8, 8
