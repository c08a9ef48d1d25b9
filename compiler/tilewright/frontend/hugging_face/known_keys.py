"""The keys that we know in each of a checkpoint's files. Any other key is refused by name.

A known key is one that we follow, or one that cannot change a result. config.json has no list: it
goes to the model's own code, which is what we compile. So do tokenizer.json and the lists of added
and special tokens, which go to the library that the runtime tokenizes with.
"""

from collections.abc import Collection, Mapping
from typing import Any

from tilewright_runtime import CompileError
from tilewright_runtime.tasks.text.settings import listed


def _keys(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


GENERATION = _keys(
    "bos_token_id eos_token_id pad_token_id decoder_start_token_id",
    "_from_model_config _commit_hash _original_object_hash transformers_version",
    # These matter only together with beams.
    "renormalize_logits early_stopping length_penalty",
    # These choose how transformers computes the same tokens, or what else it returns.
    "use_cache cache_implementation cache_config max_cache_len return_legacy_cache low_memory",
    "compile_config disable_compile continuous_batching_config prefill_chunk_size use_mtp",
    "is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_early_exit",
    "assistant_confidence_threshold assistant_lookbehind target_lookbehind speculation_type",
    "prompt_lookup_num_tokens max_matching_ngram_size return_dict_in_generate use_scan",
    "output_attentions output_hidden_states output_scores output_logits",
)
"""The keys of generation_config.json, besides those that become settings of `generate`."""

SPEECH_GENERATION = _keys(
    "no_timestamps_token_id max_initial_timestamp_index lang_to_id task_to_id is_multilingual",
    "language task forced_decoder_ids return_timestamps",
    "compression_ratio_threshold logprob_threshold no_speech_threshold",
    # These serve options that a call of transformers would have to ask for.
    "alignment_heads prev_sot_token_id",
)
"""The further keys of a speech recognizer's generation_config.json."""

PREPROCESSOR = _keys(
    "feature_extractor_type processor_class feature_size sampling_rate hop_length chunk_length",
    "n_fft n_samples nb_max_frames mel_filters dither padding_side padding_value",
    "return_attention_mask",
)
"""The keys of preprocessor_config.json. Our spectrogram is compared with the one that they give."""

TOKENIZER = _keys(
    "chat_template clean_up_tokenization_spaces split_special_tokens truncation_side",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    "model_max_length max_len src_lang tgt_lang",
    # transformers builds these into the tokenizer that the program carries, or no longer has them.
    "added_tokens_decoder additional_special_tokens extra_special_tokens extra_ids legacy",
    "model_specific_special_tokens add_prefix_space do_lower_case strip_accents errors",
    "tokenize_chinese_chars do_basic_tokenize never_split trim_offsets keep_accents remove_space",
    "split_by_punct vocab_type sp_model_kwargs spaces_between_special_tokens fix_mistral_regex",
    "use_default_system_prompt vocab_size dropout",
    # These shape a batch or parse a reply, and only in a call that asks for it.
    "padding padding_side pad_to_multiple_of pad_token_type_id max_length stride truncation",
    "truncation_strategy model_input_names return_attention_mask return_token_type_ids",
    "return_tensors add_special_tokens max_target_length response_schema response_template",
    # These record how the tokenizer was once loaded.
    "tokenizer_class processor_class auto_map backend name_or_path tokenizer_file from_slow",
    "full_tokenizer_file special_tokens_map_file merges_file vocab_file use_fast is_local",
    "local_files_only cache_dir revision trust_remote_code init_inputs _commit_hash",
    "model_type subfolder token use_auth_token force_download verbose _from_auto _from_pipeline",
    "device_map dtype torch_dtype low_cpu_mem_usage",
)
"""The keys of tokenizer_config.json, besides the tokens' names and its class's own parameters."""

SENTENCE_MODEL = _keys(
    "prompts default_prompt_name truncate_dim",
    "__version__ requirements model_type similarity_fn_name",
)
"""The keys of config_sentence_transformers.json."""

SENTENCE_TRANSFORMER = _keys(
    "max_seq_length do_lower_case transformer_task modality_config module_output_name",
    "processing_kwargs processor_kwargs tokenizer_args model_kwargs model_args",
    "config_kwargs config_args",
    # These are for an attention kernel, and for `encode_query` and `encode_document`.
    "unpad_inputs backend query_length document_length",
)
"""The keys of sentence_bert_config.json."""

SENTENCE_MODULE = _keys("idx name path type")
"""The keys of each entry in modules.json."""

SENTENCE_MODULES = {
    "Pooling": _keys(
        "embedding_dimension word_embedding_dimension include_prompt pooling_mode",
        "pooling_mode_cls_token pooling_mode_max_tokens pooling_mode_mean_tokens",
        "pooling_mode_mean_sqrt_len_tokens pooling_mode_weightedmean_tokens pooling_mode_lasttoken",
    ),
    "Dense": _keys(
        "in_features out_features bias activation_function use_residual",
        "module_input_name module_output_name",
    ),
    "Normalize": _keys("module_input_name module_output_name"),
    "Dropout": _keys("dropout"),
}
"""The keys of the config.json in the folder of each kind of module."""


def unknown(stated: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Returns the settings that are not known. A null, or an empty list or table, sets nothing."""
    return {key: x for key, x in stated.items() if key not in known and not _is_unset(x)}


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def refuse_unfollowed(name: str, files: Mapping[str, Mapping[str, Any]]) -> None:
    """Raises one error for all the settings that we do not follow, which are given by file."""
    if found := [f"{listed(settings)} in {file}" for file, settings in files.items() if settings]:
        raise CompileError(
            f"{name} has settings that Tilewright cannot follow: {'; '.join(found)}. To compile "
            "the model without them, remove them in a copy of its folder"
        )


def require_known(stated: Mapping[str, Any], known: Collection[str], where: str) -> None:
    if found := unknown(stated, known):
        raise ValueError(f"the setting {', '.join(found)} in {where} is not supported")
