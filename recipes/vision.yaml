# SmolVLM-256M-Instruct learns to name the colour of a drawn shape, from 9 tokens where it
# was made for 64. With args.blank=true the pictures are empty, and it stays at chance.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_args:
    do_image_splitting: false
    size: {longest_edge: 192}
    max_image_size: {longest_edge: 192}
    image_seq_len: 9
args:
  blank: false
data:
  train: ${here}/pictures.py:train
  val: ${here}/pictures.py:val
  prompts_per_step: 6
  max_prompt_tokens: 128
reward:
  function: exact
algorithm:
  kl_coef: 0.0
rollout:
  engine: transformers  # vLLM takes this model's pictures only at their own size of 512 pixels.
  samples_per_prompt: 8
  max_new_tokens: 3
actor:
  lr: 2.0e-5
run:
  steps: 10
  eval_every: 5
