variable "parts" {
  type    = list(string)
  default = ["north", "south"]
}

job "regions" {
  type = "batch"

  group "regions" {
    count = length(var.parts)

    constraint {
      attribute = "${attr.kernel.name}"
      value     = "linux"
    }

    task "write" {
      driver = "exec"

      template {
        destination = "local/parts.txt"
        data        = <<-EOF
          %{~ for part in var.parts ~}
          ${upper(part)}
          %{ endfor ~}
        EOF
      }

      config {
        command = "/bin/sh"
        args    = ["-c", "sed -n $((INDEX + 1))p ${NOMAD_TASK_DIR}/parts.txt"]
      }

      env {
        INDEX = "${NOMAD_ALLOC_INDEX}"
      }

      resources {
        cpu    = 200
        memory = 32
      }
    }
  }
}
